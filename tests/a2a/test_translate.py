import copy
from contextlib import suppress

import pytest
from a2a.compat.v0_3 import conversions as sdk
from a2a.compat.v0_3 import types as v03
from a2a.types import a2a_pb2 as v1
from google.protobuf.json_format import ParseDict
from hypothesis import given

from gateway.a2a.events import read_event
from gateway.a2a.translate import METHODS_03, params_from_03, params_to_03, result_to_03, version_of
from tests.a2a.samples import damaged, events, quick, sends

PARTS = [{"text": "t"}, {"data": [1]}, {"raw": "aGk=", "filename": "f"}, {"url": "u", "mediaType": "a/b"}]
MESSAGE = {"messageId": "m", "role": "ROLE_USER", "parts": PARTS}
STATUS = {"state": "TASK_STATE_WORKING", "message": MESSAGE}
ARTIFACT = {"artifactId": "a", "parts": PARTS}
TASK = {"id": "t", "contextId": "c", "status": STATUS, "artifacts": [ARTIFACT], "history": [MESSAGE]}
WEBHOOK = {"id": "p", "url": "u", "token": "k", "authentication": {"scheme": "Bearer", "credentials": "s"}}
PUSH = {"taskId": "t", **WEBHOOK}
SEND = {"message": MESSAGE, "configuration": {"returnImmediately": True, "taskPushNotificationConfig": WEBHOOK}}
PUSH_ID = {"taskId": "t", "id": "p"}
# The method, its params and result in 1.0, and the stem of the SDK's 0.3 types for it.
CALLS = [
    ("SendMessage", SEND, {"task": TASK}, "SendMessage"),
    ("SendStreamingMessage", SEND, {"statusUpdate": {"taskId": "t", "status": STATUS}}, "SendStreamingMessage"),
    ("SubscribeToTask", {"id": "t"}, {"artifactUpdate": {"taskId": "t", "artifact": ARTIFACT}}, None),
    ("GetTask", {"id": "t", "historyLength": 0}, TASK, "GetTask"),
    ("CancelTask", {"id": "t"}, TASK, "CancelTask"),
    ("ListTasks", {"status": "TASK_STATE_FAILED"}, {"tasks": [TASK], "nextPageToken": ""}, None),
    ("CreateTaskPushNotificationConfig", PUSH, PUSH, "SetTaskPushNotificationConfig"),
    ("GetTaskPushNotificationConfig", PUSH_ID, PUSH, "GetTaskPushNotificationConfig"),
    ("ListTaskPushNotificationConfigs", {"taskId": "t"}, {"configs": [PUSH]}, "ListTaskPushNotificationConfig"),
    ("DeleteTaskPushNotificationConfig", PUSH_ID, {}, "DeleteTaskPushNotificationConfig"),
    ("GetExtendedAgentCard", {}, {"name": "n"}, None),
]


@quick
@given(events)
def test_events_round_trip_and_mean_the_same_to_the_sdk(event):
    before = copy.deepcopy(event)
    old = result_to_03("SendStreamingMessage", event)
    parsed = v03.SendStreamingMessageSuccessResponse.model_validate({"id": 1, "result": old})
    assert sdk.to_core_stream_response(parsed) == ParseDict(event, v1.StreamResponse())
    assert read_event(old) == event == before


@quick
@given(events)
def test_events_that_the_sdk_wrote_in_03_are_read(event):
    proto = ParseDict(event, v1.StreamResponse())
    old = sdk.to_compat_stream_response(proto, 1).result.model_dump(mode="json", by_alias=True)
    assert ParseDict(read_event(old), v1.StreamResponse()) == proto


@quick
@given(sends)
def test_sends_round_trip_and_mean_the_same_to_the_sdk(params):
    before = copy.deepcopy(params)
    old = params_to_03("SendMessage", params)
    parsed = v03.SendMessageRequest.model_validate({"id": 1, "params": old})
    assert sdk.to_core_send_message_request(parsed) == ParseDict(
        {"configuration": {}} | params, v1.SendMessageRequest()
    )
    assert params_from_03("SendMessage", old) == params == before


@pytest.mark.parametrize(("method", "params", "result", "stem"), CALLS)
def test_every_methods_params_round_trip_and_the_sdk_reads_its_result(method, params, result, stem):
    old_params, old_result = params_to_03(method, params), result_to_03(method, result)
    assert params_from_03(method, old_params) == params
    if stem:
        getattr(v03, f"{stem}Request").model_validate({"id": 1, "method": METHODS_03[method], "params": old_params})
        getattr(v03, f"{stem}SuccessResponse").model_validate({"id": 1, "result": old_result})


@pytest.mark.parametrize(("method", "params", "result"), [call[:3] for call in CALLS])
def test_damaged_input_raises_only_value_error_and_is_left_unchanged(method, params, result):
    for translate, value in [
        (params_to_03, params),
        (params_from_03, params_to_03(method, params)),
        (result_to_03, result),
    ]:
        for variant in damaged(value):
            before = repr(variant)
            with suppress(ValueError):
                translate(method, variant)
            assert repr(variant) == before


def test_an_error_names_the_field():
    message = {"role": "user", "parts": [{"text": "a"}, {"kind": "file", "file": {"uri": 5}}]}
    with pytest.raises(ValueError, match=r"^params\.message\.parts\[1\]\.file\.uri must be a string$"):
        params_from_03("SendMessage", {"message": message})


def test_blocking_is_the_default_and_is_spelled_out():
    old = params_to_03("SendMessage", {"message": MESSAGE})
    assert old.pop("configuration") == {"blocking": True}
    assert "configuration" not in params_from_03("SendMessage", old)


def test_an_unknown_field_does_not_become_a_webhook():
    params = {"message": MESSAGE, "configuration": {"pushNotificationConfig": WEBHOOK}}
    assert params_to_03("SendMessage", params)["configuration"] == {"blocking": True}


@pytest.mark.parametrize(("state", "final"), [("WORKING", False), ("INPUT_REQUIRED", True), ("REJECTED", True)])
def test_final_follows_the_state(state, final):
    event = {"statusUpdate": {"taskId": "t", "status": {"state": f"TASK_STATE_{state}"}}}
    assert result_to_03("SubscribeToTask", event)["final"] is final


def test_unknown_fields_are_carried_at_every_level():
    parts = [{"kind": "file", "file": {"uri": "u", "x": 1}, "x": 2}, {"kind": "data", "data": {"kind": "k"}}]
    message = {"kind": "message", "messageId": "m", "role": "agent", "parts": parts, "x": 3}
    task = {"kind": "task", "id": "t", "contextId": "c", "status": {"state": "failed", "message": message, "x": 4}}
    assert result_to_03("SendMessage", read_event(task) | {"x": 5}) == task | {"x": 5}


def test_url_safe_base64_is_made_standard():
    old = result_to_03("SendMessage", {"message": MESSAGE | {"parts": [{"raw": "-_8"}]}})
    assert old["parts"][0]["file"] == {"bytes": "+/8="}


def test_a_result_without_a_kind_is_known_by_its_fields():
    assert list(read_event({"id": "t", "status": {"state": "working"}})) == ["task"]
    assert list(read_event({"taskId": "t", "status": {"state": "working"}})) == ["statusUpdate"]


def test_versions_are_read_as_cards_spell_them():
    spellings = {"1.0": "1.0", "1.0.0": "1.0", " 0.3 ": "0.3", "0.3.0": "0.3", "0.2.6": "0.3"}
    assert {text: version_of(text) for text in spellings} == spellings
    assert {version_of(text) for text in ("", "2.0", "0.30", "1.01", "0.1.0")} == {None}
