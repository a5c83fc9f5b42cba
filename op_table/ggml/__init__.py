"""The ggml graph, and ggml's functions to build one. This package does not depend on OpenVINO."""

# ruff: noqa: F403
from op_table.ggml.dims import minimum as minimum
from op_table.ggml.dims import symbol as symbol
from op_table.ggml.dims import to_int as to_int
from op_table.ggml.functions.arithmetic import *
from op_table.ggml.functions.attention import *
from op_table.ggml.functions.convolution import *
from op_table.ggml.functions.experts import *
from op_table.ggml.functions.hyper_connections import *
from op_table.ggml.functions.leaves import *
from op_table.ggml.functions.movement import *
from op_table.ggml.functions.padding import *
from op_table.ggml.functions.positions import *
from op_table.ggml.functions.recurrent import *
from op_table.ggml.functions.resampling import *
from op_table.ggml.functions.sorting import *
from op_table.ggml.functions.sparse_attention import *
from op_table.ggml.functions.views import *
from op_table.ggml.functions.windows import *
from op_table.ggml.params import declare as declare
from op_table.ggml.tensor import Tensor as Tensor
from op_table.ggml.tensor import in_place as in_place
from op_table.ggml.tensor import node as node
