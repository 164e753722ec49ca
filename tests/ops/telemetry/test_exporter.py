"""Export of whole runs to a mock OTLP collector."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import nats
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from shipfold.ops import bootstrap
from shipfold.ops.telemetry import exporter
from tests.support.environment import MODEL, PLAIN_WORKFLOW
from tests.support.mock_collector import MockCollector, decode_attributes
from tests.support.mock_llm import serve_in_thread
from tests.support.scripted_model import GATE, ScriptedModel, build_finish_call, build_spec, build_write_calls

CALLER_TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
CALLER_SPAN_ID = "b7ad6b7169203331"
UNREACHABLE_TIMEOUT = 100_000  # A test that waits for this long times out.


class MockTraceService(trace_service_pb2_grpc.TraceServiceServicer):
    """Records gRPC exports in `collector`, or rejects them while `is_rejecting` is true."""

    def __init__(self, collector):
        self.collector = collector
        self.is_rejecting = False

    def Export(self, request, context):
        if self.is_rejecting:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "rejected")
        self.collector.record_spans(request)
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture
def collector(monkeypatch):
    with serve_in_thread(MockCollector()) as server:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.url)
        yield server


@pytest.fixture
def grpc_service(monkeypatch):
    """A running MockTraceService, with its `address`."""
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    with MockCollector() as span_recorder:
        service = MockTraceService(span_recorder)
        server = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(service, server)
        service.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        yield service
        server.stop(None)


def assert_single_trace(collector):
    span_ids = [span.id for span in collector.spans]
    assert len(set(span_ids)) == len(span_ids)
    assert len({span.trace_id for span in collector.spans}) == 1
    assert [span.name for span in collector.find_root_spans()] == ["invoke_workflow plain"]


async def test_run_is_exported_incrementally_as_single_trace(environment, collector):
    def write_failing_module(request):
        if request.turn == 2:
            collector.wait_for_span("execute_tool write")  # It belongs to this task, which is still open.
        return build_write_calls("one", "wrong") if request.turn == 1 else build_finish_call()

    (environment.directory / "user.toml").write_text(f'endpoints."{MODEL}".prices = [1, 2]')
    run = await environment.execute_run(ScriptedModel("one", overrides={"build/one#1": write_failing_module}))
    assert_single_trace(collector)
    chat_spans = collector.find_spans("chat")
    assert len(chat_spans) == len(environment.model.requests)
    assert sum(span.attributes["gen_ai.usage.input_tokens"] for span in chat_spans) == run.spend.input_tokens

    spans_by_id = {span.id: span for span in collector.spans}
    ancestry = [next(span for span in collector.find_spans("gate test") if span.error)]
    while ancestry[-1].parent_id:
        ancestry.append(spans_by_id[ancestry[-1].parent_id])
    expected_names = [
        "gate test",
        "invoke_agent verifier",
        "stage gate/one",
        "stage slice/one",
        "invoke_workflow plain",
    ]
    assert [span.name for span in ancestry] == expected_names
    gate_verdicts = [
        (span.attributes["shipfold.round"], span.attributes["shipfold.verdict"])
        for span in collector.find_spans("invoke_agent")
        if span.attributes["shipfold.stage"] == "gate"
    ]
    assert gate_verdicts == [(1, "red"), (2, "green")]

    assert "def name" not in repr(collector.spans)
    assert "gen_ai.input.messages" not in repr(collector.spans)
    expected_metrics = {f"shipfold.{name}" for name in ("cost", "task.duration", "task.queue_wait", "retries")}
    assert expected_metrics <= set(collector.metrics)
    token_points = collector.metrics["gen_ai.client.token.usage"].histogram.data_points
    assert sum(point.sum for point in token_points) == run.spend.tokens
    assert collector.metrics["shipfold.cost"].sum.data_points[0].as_double == pytest.approx(run.spend.usd)
    log_attributes = [decode_attributes(record.attributes) for record in collector.logs]
    assert {"shipfold.run": run.id, "shipfold.task": "gate/one#1"} in log_attributes

    with serve_in_thread(MockCollector()) as viewer:
        summary = environment.run_cli_json("trace", "--endpoint", viewer.url, "--content")
    assert {span.id for span in viewer.spans} == set(spans_by_id)
    assert summary["trace"] == ancestry[0].trace_id
    assert "def name" in repr([span.attributes["gen_ai.output.messages"] for span in viewer.find_spans("chat")])


async def test_halted_and_resumed_run_is_single_trace(environment, collector):
    assert (await environment.execute_run(ScriptedModel("one"), "--set", "tokens=10")).state == "halted"
    assert_single_trace(collector)
    assert "budget" in collector.find_root_spans()[0].error
    assert (await environment.resume_run("tokens=10000000")).state == "delivered"
    assert_single_trace(collector)
    states = [span.attributes["shipfold.state"] for span in collector.find_spans("invoke_workflow")]
    assert states == ["halted", "delivered"]


async def test_trace_is_complete_after_exporting_worker_is_killed(environment, collector):
    blocked = threading.Event()
    released = threading.Event()

    def block_second_turn(request):
        if request.turn == 2 and not blocked.is_set():
            blocked.set()
            released.wait(200)

    environment.model.script = ScriptedModel("one", overrides={"build/one#1": block_second_turn})
    (environment.directory / "user.toml").write_text(f"workflow = {json.dumps(str(PLAIN_WORKFLOW))}")
    actor_arguments = (
        "actor",
        "planner",
        "implementer",
        "verifier",
        "reviewer",
        "--api-base",
        environment.model.url,
    )
    request = {
        "id": "r",
        "repo": str(environment.repo),
        "spec": build_spec("one"),
        "gates": [GATE],
        "model": MODEL,
    }
    async with bootstrap.open_bus() as bus:
        client = await nats.connect(bus.url)
        headers = {"traceparent": f"00-{CALLER_TRACE_ID}-{CALLER_SPAN_ID}-01"}
        await client.request("project.requested", json.dumps(request).encode(), 30, headers=headers)
        await client.close()
        with environment.start_cli(*actor_arguments) as first_worker:
            try:
                assert blocked.wait(120)
                collector.wait_for_span("execute_tool write")
            finally:
                first_worker.kill()
        released.set()
        with environment.start_cli(*actor_arguments) as second_worker:
            try:
                collector.wait_for_span("invoke_workflow")
            finally:
                second_worker.terminate()
            assert "run=r task=build/one#1" in second_worker.communicate()[1]
    assert {span.trace_id for span in collector.spans} == {CALLER_TRACE_ID}
    root_spans = [(span.name, span.parent_id) for span in collector.find_root_spans()]
    assert root_spans == [("invoke_workflow plain", CALLER_SPAN_ID)]
    takeover_attributes = collector.find_spans("takeover")[0].attributes
    assert takeover_attributes["shipfold.takeover.from"].endswith(f":{first_worker.pid}")
    assert takeover_attributes["shipfold.takeover.to"].endswith(f":{second_worker.pid}")
    unique_chat_spans = {span.id: span for span in collector.find_spans("chat")}.values()
    assert len(unique_chat_spans) == len(environment.model.requests)
    assert sum(bool(span.error) for span in unique_chat_spans) == 1


async def test_unresponsive_collector_does_not_block_run(environment, monkeypatch, caplog):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", str(UNREACHABLE_TIMEOUT))
        run = await environment.execute_run(ScriptedModel("one"))
    assert run.state == "delivered"
    assert caplog.text.count(f"shipfold trace {run.id}") == 1


@pytest.mark.parametrize("traces_exporter", ["otlp", "none"])
async def test_exit_does_not_wait_for_sdk_retries(environment, collector, monkeypatch, caplog, traces_exporter):
    monkeypatch.setattr(exporter, "DRAIN_TIMEOUT_SECONDS", UNREACHABLE_TIMEOUT)
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", traces_exporter)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", str(UNREACHABLE_TIMEOUT))

    def stop_collector(_):
        if traces_exporter == "otlp":
            collector.wait_for_span("invoke_agent")
        collector.shutdown()
        collector.server_close()

    async with bootstrap.open_bus():
        run = await environment.execute_run(ScriptedModel("one", overrides={"review/*": stop_collector}))
        assert time.time() - run.update_time < 15  # The SDK's retries take at least 25 seconds.
    assert run.state == "delivered"
    assert (f"shipfold trace {run.id}" in caplog.text) == (traces_exporter == "otlp")


async def test_exit_does_not_wait_after_failed_export(environment, grpc_service, monkeypatch, caplog):
    for name in ("DRAIN_TIMEOUT_SECONDS", "RESPONSE_TIMEOUT_SECONDS", "FIRST_RESPONSE_TIMEOUT_SECONDS"):
        monkeypatch.setattr(exporter, name, UNREACHABLE_TIMEOUT)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://{grpc_service.address}")
    grpc_service.is_rejecting = True
    async with bootstrap.open_bus():
        run = await environment.execute_run(ScriptedModel("one"))
        assert time.time() - run.update_time < 15
    assert run.state == "delivered"
    assert caplog.text.count(f"shipfold trace {run.id}") == 1


async def test_trace_command_exports_over_grpc_and_reports_rejection(environment, grpc_service):
    await environment.execute_run(ScriptedModel("one"))
    arguments = ("trace", "--endpoint", f"http://{grpc_service.address}")
    assert environment.run_cli_json(*arguments)["spans"] == len(grpc_service.collector.spans)
    assert_single_trace(grpc_service.collector)
    grpc_service.is_rejecting = True
    assert grpc_service.address in environment.run_cli_json(*arguments, expected_status=1)["error"]
