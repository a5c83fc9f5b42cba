"""Embeds text files, or transcribes audio files, with Ray Data on a local cluster. The results are JSON lines."""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import ov_frontend as ovf
from ov_frontend.formats.sources import resolve

# Ray reads these at import time. The second binds it to loopback on every platform.
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

import ray


class FileProcessor:
    """A Ray actor that loads the model once. A file that fails gets an `error` field, and does not stop the job."""

    def __init__(self, model: Path, threads: int) -> None:
        self.model = ovf.load(model, threads=threads)

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        try:
            if isinstance(self.model, ovf.SpeechModel):
                result = self.model.transcribe(row["path"]).text
            else:
                result = self.model.embed(Path(row["path"]).read_text("utf-8"), truncate=True).tolist()
        except (ovf.Error, OSError, UnicodeError) as error:
            return row | {"result": None, "error": str(error)}
        return row | {"result": result, "error": None}


def start_ray(state_directory: Path, n_cpus: int) -> None:
    """Start a local Ray cluster with `state_directory` as its home directory.

    Even with usage statistics off, Ray queries cloud metadata endpoints unless it finds a bootstrap configuration.
    """
    (state_directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with mock.patch.dict(os.environ, HOME=str(state_directory), USERPROFILE=str(state_directory)):
        ray.init(address="local", include_dashboard=False, num_cpus=n_cpus)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("files", type=Path, help="a directory of text or audio files")
    parser.add_argument("output", type=Path, help="a directory for the results")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="CPU threads per actor")
    options = parser.parse_args()
    rows = [{"path": str(path)} for path in sorted(options.files.resolve().rglob("*")) if path.is_file()]
    if not rows:
        parser.error(f"{options.files} contains no files")
    model = resolve(options.model).resolve()  # download once, before the actors start
    with tempfile.TemporaryDirectory() as state_directory:
        start_ray(Path(state_directory), options.actors * options.threads + 1)  # one extra CPU writes the results
        try:
            ray.data.from_items(rows).map(
                FileProcessor,
                fn_constructor_args=(model, options.threads),
                compute=ray.data.ActorPoolStrategy(size=options.actors),
                num_cpus=options.threads,
            ).write_json(str(options.output.resolve()))
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
