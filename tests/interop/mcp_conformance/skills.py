"""The tools that the suite expects, as `function` agents. They speak only the gateway's own terms."""

import asyncio
import json

from gateway import SkillResult

IMAGE = {"raw": "iVBORw0KGgo=", "mediaType": "image/png"}
NOTE = {"raw": "QSBub3Rl", "mediaType": "text/plain", "filename": "note.txt"}
SAMPLE = {
    "method": "sampling/createMessage",
    "params": {"messages": [{"role": "user", "content": {"type": "text", "text": "Say hello"}}], "maxTokens": 50},
}
ROOTS = {"method": "roots/list", "params": {}}
TITLED = [{"const": "value1", "title": "One"}, {"const": "value2", "title": "Two"}]
OPTIONS = {"type": "string", "enum": ["option1", "option2"]}


def form(**fields):
    schema = {"type": "object", "properties": fields}
    return {"method": "elicitation/create", "params": {"message": "Fill this in", "requestedSchema": schema}}


NAME = form(name={"type": "string"})
FILES = {
    "test_image_content": [IMAGE],
    "test_audio_content": [{"raw": "UklGRg==", "mediaType": "audio/wav"}],
    "test_embedded_resource": [NOTE],
    "test_multiple_content_types": [IMAGE, NOTE],
}
QUESTIONS = {
    "test_sampling": [{"sample": SAMPLE}],
    "test_missing_capability": [{"sample": SAMPLE}],
    "test_elicitation": [{"name": NAME}],
    "test_streaming_elicitation": [{"name": NAME}],
    "test_elicitation_sep1034_defaults": [
        {
            "form": form(
                name={"type": "string", "default": "John Doe"},
                age={"type": "integer", "default": 30},
                score={"type": "number", "default": 95.5},
                status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
                verified={"type": "boolean", "default": True},
            )
        }
    ],
    "test_elicitation_sep1330_enums": [
        {
            "form": form(
                untitledSingle=OPTIONS,
                titledSingle={"type": "string", "oneOf": TITLED},
                legacyEnum={"type": "string", "enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
                untitledMulti={"type": "array", "items": OPTIONS},
                titledMulti={"type": "array", "items": {"anyOf": TITLED}},
            )
        }
    ],
    "test_input_required_result_elicitation": [{"user_name": NAME}],
    "test_input_required_result_sampling": [{"sample": SAMPLE}],
    "test_input_required_result_capabilities": [{"sample": SAMPLE}],
    "test_input_required_result_list_roots": [{"roots": ROOTS}],
    "test_input_required_result_request_state": [{"confirm": form(ok={"type": "boolean"})}],
    "test_input_required_result_tampered_state": [{"name": NAME}],
    "test_input_required_result_multiple_inputs": [{"name": NAME, "sample": SAMPLE, "roots": ROOTS}],
    "test_input_required_result_multi_round": [{"step1": NAME}, {"step2": form(color={"type": "string"})}],
}
WORKING = ["test_tool_with_progress", "test_tool_with_logging", "test_logging_tool"]
SCHEMAS = {
    "test_sampling": {"properties": {"prompt": {"type": "string"}}},
    "test_elicitation": {"properties": {"message": {"type": "string"}}},
    "test_headers": {"properties": {"region": {"type": "string", "x-mcp-header": "Region"}}},
    "json_schema_2020_12_tool": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
        "properties": {"address": {"$ref": "#/$defs/address"}},
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {"required": ["contactMethod"]},
        "then": {"required": ["phone"]},
        "else": {"required": ["email"]},
        "additionalProperties": False,
    },
}
NAMES = list(dict.fromkeys(["test_simple_text", "test_error_handling", *FILES, *QUESTIONS, *WORKING, *SCHEMAS]))


async def act(request):
    skill = request.skill
    if skill in QUESTIONS:
        rounds, answers = QUESTIONS[skill], request.payload.get("inputResponses")
        done = 1 + [asked.keys() for asked in rounds].index(answers.keys()) if answers else 0
        if done < len(rounds):
            return SkillResult("A question", {"inputRequests": rounds[done]}, "input-required")
        return f"state-ok: {json.dumps(answers)}"
    if skill == "test_error_handling":
        return SkillResult.failed("This tool always fails.")
    for step in range(3 if skill in WORKING else 0):
        await request.progress(f"Step {step}")
        await asyncio.sleep(0.05)
    return SkillResult("Done", artifacts=[{"parts": FILES[skill]}] if skill in FILES else [])
