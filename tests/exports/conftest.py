import json
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="package")
def genai(genai_python):
    """A function that calls a named function of genai_worker.py in GenAI's environment."""
    command = [genai_python, Path(__file__).with_name("genai_worker.py")]
    processes = []

    def call_worker(name, *arguments):
        if not processes or processes[-1].poll() is not None:
            processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        print(json.dumps([name, arguments], default=str), file=processes[-1].stdin, flush=True)
        line = next((line for line in processes[-1].stdout if line.startswith("response ")), None)
        assert line, f"GenAI exited with status {processes[-1].wait()}"
        if "error" in (response := json.loads(line.removeprefix("response "))):
            raise RuntimeError(response["error"])
        return response["result"]

    yield call_worker
    for process in processes:
        process.communicate()
