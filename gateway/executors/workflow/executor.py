"""Runs a workflow's steps, each as soon as those that it waits for have finished."""

import asyncio
from collections.abc import Mapping, Sequence

from gateway.a2a.events import WAITING
from gateway.core.codec import Json
from gateway.core.request import SkillRequest
from gateway.core.result import SkillResult
from gateway.executors.workflow.flow import Flow, passed_on
from gateway.executors.workflow.graph import Node, order_of
from gateway.executors.workflow.template import INPUT, MissingField
from gateway.store import Store

Running = asyncio.Task[SkillResult]


class Workflow:
    type = "workflow"
    delegates = True
    resumes = True

    def __init__(self, name: str, graph: dict[str, Node], store: Store) -> None:
        self._name = name
        self._graph = graph
        self._store = store
        self._steps = {name: node.step for name, node in graph.items()}
        awaited = {other for node in graph.values() for other in node.after}
        self._last = [name for name in graph if name not in awaited]

    def plan(self) -> Json:
        return {
            "steps": [
                {"id": name, "skill": node.step.skill, "targets": node.step.targets, "needs": node.after}
                for name, node in self._graph.items()
            ]
        }

    async def execute(self, request: SkillRequest) -> SkillResult:
        async with Flow(self._name, self._steps, self._store, request) as flow:
            opening = await flow.open()
            flow.ran = flow.ran or bool(flow.settled)
            running: dict[Running, str] = {}
            try:
                return await self._advance(flow, opening, running)
            finally:
                for task in running:
                    task.cancel()
                await asyncio.gather(*running, return_exceptions=True)

    async def _advance(self, flow: Flow, opening: Json, running: dict[Running, str]) -> SkillResult:
        order = order_of(self._graph)
        outputs = {INPUT: SkillResult(opening["content"], opening["payload"]), **flow.settled}
        ended: asyncio.Queue[Running] = asyncio.Queue()
        while True:
            inputs = {}
            while ready := order.get_ready():
                for name in ready:
                    if name not in outputs:
                        try:
                            inputs[name] = _input_for(self._graph[name], opening, outputs)
                        except MissingField as error:
                            return passed_on(name, SkillResult.failed(str(error)))
                    elif outputs[name].state not in WAITING:
                        order.done(name)
            if inputs:
                for name, child in (await flow.begin(inputs)).items():
                    task = asyncio.create_task(flow.call(name, child))
                    task.add_done_callback(ended.put_nowait)
                    running[task] = name
            if not running:
                return self._result(outputs)
            # Everything that has ended is looked at first, so that no step begins once another has failed.
            for task in [await ended.get(), *(ended.get_nowait() for _ in range(ended.qsize()))]:
                name = running.pop(task)
                result = outputs[name] = task.result()
                if result.is_error:
                    return passed_on(name, result)
                if result.state not in WAITING:
                    order.done(name)

    def _result(self, outputs: Mapping[str, SkillResult]) -> SkillResult:
        for name in self._graph:
            if name in outputs and outputs[name].state in WAITING:
                return passed_on(name, outputs[name])
        return _joined(self._last, outputs)


def _input_for(node: Node, opening: Json, outputs: Mapping[str, SkillResult]) -> Json:
    fields = opening
    if node.needs:
        output = _joined(node.needs, outputs)
        parts = [part for artifact in output.artifacts for part in artifact["parts"] if "raw" in part or "url" in part]
        fields = {"content": output.text, "parts": parts}
        if isinstance(output.data, dict):
            fields["payload"] = output.data
        elif output.data is not None:
            parts.append({"data": output.data})
    return {**fields, "content": node.template.fill(outputs)} if node.template else fields


def _joined(names: Sequence[str], outputs: Mapping[str, SkillResult]) -> SkillResult:
    """Several steps' outputs as one."""
    if len(names) == 1:
        return passed_on(names[0], outputs[names[0]])
    results = {name: outputs[name] for name in names}
    return SkillResult(
        "\n\n".join(result.text for result in results.values() if result.text),
        {name: result.data for name, result in results.items() if result.data is not None} or None,
        "skipped" if all(result.state == "skipped" for result in results.values()) else "completed",
        # Two agents may well give their artifacts the same id, and clients keep one artifact for each.
        [
            {**artifact, "artifactId": f"{name}/{artifact.get('artifactId', index)}"}
            for name, result in results.items()
            for index, artifact in enumerate(result.artifacts)
        ],
    )
