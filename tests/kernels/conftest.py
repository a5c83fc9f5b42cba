import pytest

from op_table.kernels.instruction_sets import detect_instruction_set


@pytest.fixture(scope="session")
def host_isa():
    if not (isa := detect_instruction_set()):
        pytest.skip("this CPU uses no JIT-compiled kernels")
    return isa
