"""Loaded by every Python interpreter that a gate starts, so it must run on old versions and not import shipfold.

It makes unittest and pytest stream each test's result to the collector (see `result_channel.py`).
"""

import importlib.machinery
import importlib.util
import json
import os
import sys

HOOK_DIRECTORY = os.path.dirname(os.path.abspath(__file__))
SHIM_DIRECTORY = os.path.join(HOOK_DIRECTORY, "python_bin")
REPORTS_DIRECTORY = os.path.join(os.path.dirname(HOOK_DIRECTORY), "reports")
# Bound at start-up, because tests mock these functions.
encode_json = json.JSONEncoder(ensure_ascii=False).encode
get_process_id = os.getpid
OPEN_STREAMS = []
OUTCOMES_BY_METHOD = {
    "addSuccess": "passed",
    "addFailure": "failed",
    "addError": "failed",
    "addUnexpectedSuccess": "failed",
    "addSkip": "skipped",
    "addExpectedFailure": "skipped",
}


def is_nested():
    """Return whether a test started this runner. Such a runner often fails on purpose, and is not reported."""
    return bool(OPEN_STREAMS) or "PYTEST_CURRENT_TEST" in os.environ or "SHIPFOLD_NESTED" in os.environ


def get_test_id(test):
    """Return the id of the unittest case `test`, in the form `module.Class::method`."""
    test = getattr(test, "test_case", test)  # A subtest is reported as its parent test.
    if type(test).__module__ == "unittest.loader":  # A placeholder for a module that failed to load.
        return test._testMethodName
    return test.id() if " " in test.id() else "::".join(test.id().rsplit(".", 1))


def remove_hook_entries(search_path):
    """Return the value of PATH or PYTHONPATH without the entries that load this module."""
    entries = search_path.split(os.pathsep)
    hook_entries = (HOOK_DIRECTORY, SHIM_DIRECTORY)
    return os.pathsep.join(entry for entry in entries if os.path.abspath(entry) not in hook_entries)


class ResultStream:
    """A test run's pipe to the collector. It has no path once open, and subprocesses do not inherit it."""

    def __init__(self):
        name = f"python-{os.getpid()}-{os.urandom(4).hex()}.jsonl"
        path = os.path.join(REPORTS_DIRECTORY, "streams", name)
        os.mkfifo(path)
        control = os.open(os.path.join(REPORTS_DIRECTORY, "control"), os.O_WRONLY)
        os.write(control, f"{name}\n".encode())
        os.close(control)
        self.pipe = open(path, "wb")  # noqa: SIM115
        os.unlink(path)
        self.process_id = get_process_id()
        self.result_count = 0
        os.environ["SHIPFOLD_NESTED"] = "1"
        # A test may give its subprocess these variables alone, without SHIPFOLD_NESTED.
        self.search_paths = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        for variable, search_path in self.search_paths.items():
            os.environ[variable] = remove_hook_entries(search_path)
        OPEN_STREAMS.append(self)
        self.write_record("start")

    def write_record(self, record):
        if get_process_id() == self.process_id:  # A forked child must not write to its parent's stream.
            self.pipe.write(encode_json(record).encode(errors="replace") + b"\n")
            self.pipe.flush()

    def write_result(self, test_id, outcome, skip_reason=""):
        self.result_count += 1
        self.write_record([test_id, outcome, skip_reason])

    def close_pipe(self):
        self.write_record(self.result_count)
        self.pipe.close()
        OPEN_STREAMS.remove(self)
        os.environ.pop("SHIPFOLD_NESTED", None)
        os.environ.update(self.search_paths)


def patch_unittest(module):
    """Make TextTestResult in `module`, which is `unittest.runner`, stream its results."""
    streams = {}  # By the id of the outermost run's result object.
    passed_subtests = []  # Of the current test, until it reports an outcome of its own.

    def open_stream(test_result):
        if not is_nested():
            streams[id(test_result)] = ResultStream()

    def close_stream(test_result):
        if id(test_result) in streams:
            streams.pop(id(test_result)).close_pipe()

    def build_result_hook(outcome):
        def write_result(test_result, test, detail="", *_):
            if id(test_result) not in streams:
                return
            if not hasattr(test, "test_case"):
                passed_subtests.clear()
            streams[id(test_result)].write_result(
                get_test_id(test), outcome, detail if isinstance(detail, str) else ""
            )

        return write_result

    def write_subtest_result(test_result, test, subtest, error):
        if error:
            build_result_hook("failed")(test_result, test)
        elif id(test_result) in streams:
            passed_subtests.append(subtest)

    def write_partial_pass(test_result, test):
        # unittest reports no outcome for a test that skipped a subtest, even if its other subtests passed.
        if passed_subtests:
            build_result_hook("passed")(test_result, test)

    hooks = {name: build_result_hook(outcome) for name, outcome in OUTCOMES_BY_METHOD.items()}
    hooks.update(startTestRun=open_stream, stopTestRun=close_stream, addSubTest=write_subtest_result)
    hooks.update(stopTest=write_partial_pass)
    for name, hook in hooks.items():
        install_pre_call_hook(module.TextTestResult, name, hook)


class PytestReporter:
    """A pytest plugin that streams results under the ids of pytest's JUnit report."""

    def __init__(self, junitxml):
        self.junitxml = junitxml
        self.stream = ResultStream()

    def pytest_collectreport(self, report):
        if not report.passed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report):
        *scopes, name = self.junitxml.mangle_test_address(report.nodeid)
        test_id = "::".join(filter(None, (".".join(scopes), name)))
        if report.failed:
            self.stream.write_result(test_id, "failed")
        elif hasattr(report, "context"):  # A subtest. Its parent test is reported separately.
            return
        elif report.skipped or hasattr(report, "wasxfail"):
            skip_reason = report.longrepr[2] if isinstance(report.longrepr, (tuple, list)) else ""
            self.stream.write_result(test_id, "skipped", str(skip_reason))
        elif report.passed and report.when == "call":
            self.stream.write_result(test_id, "passed")

    def pytest_unconfigure(self):
        self.stream.close_pipe()


def patch_pytest(module):
    """Make the configure hook of `module`, which is `_pytest.junitxml`, register a PytestReporter."""

    def register_reporter(config):
        if is_nested() or config.option.help or config.option.version:
            return
        config.option.maxfail = 0  # With `-x`, a tolerated failure would hide all later failures.
        config.option.continue_on_collection_errors = True  # tox and Turborepo drop PYTEST_ADDOPTS.
        config.pluginmanager.register(PytestReporter(module))

    install_pre_call_hook(module, "pytest_configure", register_reporter)


def patch_tox(_):
    """Keep this module on the PYTHONPATH of the commands that tox starts, whose environment it rebuilds."""
    import subprocess

    original = subprocess.Popen.__init__

    def start_process(process, *args, **kwargs):
        if kwargs.get("env") is not None and not is_nested():
            entries = (HOOK_DIRECTORY, remove_hook_entries(kwargs["env"].get("PYTHONPATH", "")))
            kwargs["env"] = {**kwargs["env"], "PYTHONPATH": os.pathsep.join(filter(None, entries))}
        original(process, *args, **kwargs)

    subprocess.Popen.__init__ = start_process


def install_pre_call_hook(owner, name, hook):
    """Replace the function `name` of `owner` with a wrapper that first calls `hook(*args)`."""
    import functools  # Not at the top, because every interpreter would import it at start-up.

    original = getattr(owner, name)

    @functools.wraps(original)
    def call_with_hook(*args, **kwargs):
        hook(*args)
        return original(*args, **kwargs)

    setattr(owner, name, call_with_hook)


class RunnerImportHook:
    """A meta path finder that patches a test runner when it is imported, so other processes never import it."""

    def __init__(self):
        self.patch_functions = {
            "unittest.runner": patch_unittest,
            "_pytest.junitxml": patch_pytest,
            "tox": patch_tox,
        }

    def find_spec(self, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in self.patch_functions else None
        if spec:
            exec_module = spec.loader.exec_module

            def exec_and_patch_module(module):
                exec_module(module)
                self.patch_functions[name](module)

            spec.loader.exec_module = exec_and_patch_module
        return spec


def load_shadowed_sitecustomize():
    """Remove this directory from `sys.path`, and execute the next `sitecustomize` module if there is one."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HOOK_DIRECTORY]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if not is_nested():
    sys.meta_path.insert(0, RunnerImportHook())
load_shadowed_sitecustomize()
