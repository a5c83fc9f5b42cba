"""The project's exceptions. Each message is one line that names the cause."""


class Error(Exception):
    """The base class of every exception that the project raises deliberately."""


class FormatError(Error):
    """A file is corrupt, or is not in the expected format."""


class UnsupportedError(Error):
    """A valid model or graph requires a feature that is not implemented."""


class DeviceError(Error):
    """A device is missing, is out of memory, or fails to compile or run a model."""


class InputError(Error, ValueError):
    """An argument, prompt or message is invalid."""
