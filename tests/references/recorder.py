"""The pytest plugin that records reference results."""

from collections import defaultdict

import pytest

from tests.references import store

RECORDER_KEY = pytest.StashKey()


def uses_recordings(item):
    return "reference" in getattr(item, "fixturenames", ())


class ReferenceRecorder:
    """Collects the results of a run, and writes them at its end. Tests that did not run keep their recordings."""

    def __init__(self, llama_directory, whisper_directory=None):
        self.directories = {"llama.cpp": llama_directory, "whisper.cpp": whisper_directory}
        self._test_names_by_module = {}
        self._recordings_by_module = defaultdict(dict)

    def add_recording(self, item, recording):
        self._recordings_by_module[item.path].setdefault(item.name, []).append(recording)

    def pytest_configure(self, config):
        config.stash[RECORDER_KEY] = self

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        """Note all of a module's tests, before node ids and -k select among them."""
        report = yield
        if isinstance(collector, pytest.Module) and report.passed:
            self._test_names_by_module[collector.path] = {item.name for item in report.result if uses_recordings(item)}
        return report

    def pytest_sessionfinish(self):
        """Write the new recordings, and prune those of tests and modules that no longer exist."""
        for module_path, test_names in self._test_names_by_module.items():
            recordings = store.read_recordings(module_path) | self._recordings_by_module[module_path]
            store.write_recordings(module_path, {name: recordings[name] for name in recordings.keys() & test_names})
        for module_path in store.list_recorded_modules():
            if not module_path.exists():
                store.write_recordings(module_path, {})
