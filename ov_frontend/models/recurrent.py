"""Recurrent layers: causal convolution, Mamba's selective scan and the gated delta net."""

from op_table import ggml
from op_table.errors import FormatError
from op_table.ggml import Tensor
from op_table.ggml.dims import Dim
from ov_frontend.models.blocks import add_bias, linear, split_features
from ov_frontend.models.builder import Builder
from ov_frontend.models.weights import Weights

_PADDING_TIME_STEP = -1e4  # its softplus is 0, and it is representable in f16


def build_causal_conv(builder: Builder, x: Tensor, weights: Weights, name: str) -> Tensor:
    """Convolve each channel of `x` along the tokens. The state is the last `kernel size - 1` rows before padding."""
    n_channels = x.ne[0]
    kernel = weights(f"{name}.weight", None, n_channels)
    state = builder.create_recurrent_state("conv", weights, n_channels, kernel.ne[0] - 1)
    rows = ggml.concat(state, builder.to_sequence_shape(x), 1)
    builder.update_recurrent_state(state, builder.select_last_rows(rows, state.ne[1]))
    return add_bias(builder.to_batch_shape(ggml.ssm_conv(ggml.transpose(rows), kernel)), weights, name)


def build_mamba_layer(builder: Builder, x: Tensor, weights: Weights, normalize_dt_b_c: bool = False) -> Tensor:
    inner_size, state_size, dt_rank = _read_ssm_sizes(builder, "inner_size", "state_size", "time_step_rank")
    x, gate = split_features(linear(x, weights, "ssm_in", 2 * inner_size), inner_size, inner_size)
    x = ggml.silu(build_causal_conv(builder, x, weights, "ssm_conv1d"))

    def normalize_operand(operand: Tensor, norm_name: str) -> Tensor:
        if f"{norm_name}.weight" in weights:
            return builder.rms_norm(operand, weights, norm_name)
        return builder.normalize_rms(operand) if normalize_dt_b_c else operand

    operands = split_features(linear(x, weights, "ssm_x", dt_rank + 2 * state_size), dt_rank, state_size, state_size)
    dt, b, c = map(normalize_operand, operands, ("ssm_dt_norm", "ssm_b_norm", "ssm_c_norm"), strict=True)
    dt = linear(dt, weights, "ssm_dt", inner_size)
    heads = builder.to_sequence_shape(x, 1, inner_size)
    y = _build_selective_scan(builder, weights, heads, dt, weights("ssm_a", state_size, inner_size), b, c, state_size)
    y = builder.to_batch_shape(y) + x * weights("ssm_d", inner_size)
    return linear(ggml.swiglu(gate, y), weights, "ssm_out", builder.n_embd)


def build_mamba2_layer(builder: Builder, x: Tensor, weights: Weights) -> Tensor:
    inner_size, state_size, n_heads, n_groups = _read_ssm_sizes(
        builder, "inner_size", "state_size", "time_step_rank", "group_count"
    )
    _check_head_counts(builder, inner_size, n_heads, n_groups)
    widths = (inner_size, inner_size + 2 * n_groups * state_size, n_heads)
    gate, xbc, dt = split_features(linear(x, weights, "ssm_in", sum(widths)), *widths)
    xbc = ggml.silu(build_causal_conv(builder, xbc, weights, "ssm_conv1d"))
    x, b, c = split_features(xbc, inner_size, n_groups * state_size, n_groups * state_size)
    x = builder.to_sequence_shape(x, inner_size // n_heads, n_heads)
    dt = add_bias(dt, weights, "ssm_dt")
    y = _build_selective_scan(builder, weights, x, dt, weights("ssm_a", 1, n_heads), b, c, state_size)
    y = ggml.swiglu(gate, builder.to_batch_shape(y + x * weights("ssm_d", 1, n_heads)))
    if gains := weights.get_optional("ssm_norm.weight", inner_size // n_groups, n_groups):
        groups = ggml.reshape(y, inner_size // n_groups, n_groups, *builder.batch_shape)
        y = builder.to_batch_shape(builder.normalize_rms(groups) * gains)
    return linear(y, weights, "ssm_out", builder.n_embd)


def build_delta_net_layer(builder: Builder, x: Tensor, weights: Weights, grouped_by_key_head: bool = False) -> Tensor:
    """Build a gated delta net.

    Value head `i` uses key head `i // group_size` if `grouped_by_key_head`, and otherwise `i % n_key_heads`.
    """
    head_size, n_heads, n_key_heads = _read_ssm_sizes(builder, "state_size", "time_step_rank", "group_count")
    key_width = head_size * n_key_heads
    value_width = head_size * n_heads
    qkv_width = 2 * key_width + value_width
    _check_head_counts(builder, value_width, n_heads, n_key_heads)
    group_size = n_heads // n_key_heads

    if "attn_qkv_gate.weight" in weights:
        qkv, gate = split_features(linear(x, weights, "attn_qkv_gate", qkv_width + value_width), qkv_width, value_width)
    elif grouped_by_key_head and "attn_qkv.weight" not in weights:
        widths = (head_size, head_size, head_size * group_size, head_size * group_size)
        q, k, v, gate = _split_interleaved(builder, linear(x, weights, "ssm_in"), n_key_heads, *widths)
        qkv = ggml.concat(ggml.concat(q, k, 0), v, 0)
    else:
        weights.ignore_tensors("ssm_in.weight", "ssm_in.scale")  # an older layout of the same matrices
        qkv = linear(x, weights, "attn_qkv", qkv_width)
        gate = linear(x, weights, "attn_gate", value_width)

    if grouped_by_key_head:
        beta, alpha = _split_interleaved(builder, linear(x, weights, "ssm_ba"), n_key_heads, group_size, group_size)
    elif "ssm_beta_alpha.weight" in weights:
        beta, alpha = split_features(linear(x, weights, "ssm_beta_alpha", 2 * n_heads), n_heads, n_heads)
    else:
        beta = linear(x, weights, "ssm_beta", n_heads)
        alpha = linear(x, weights, "ssm_alpha", n_heads)
    log_decay = ggml.softplus(add_bias(alpha, weights, "ssm_dt")) * weights("ssm_a", n_heads)

    def normalize_heads(projection: Tensor) -> Tensor:
        """Scale each head to unit L2 norm. If `grouped_by_key_head`, repeat it for each of its value heads."""
        heads = builder.to_sequence_shape(projection, head_size, n_key_heads)
        heads = ggml.scale(ggml.rms_norm(heads, builder.rms_eps / head_size), head_size**-0.5)
        if not grouped_by_key_head or group_size == 1:
            return heads
        heads = ggml.reshape(heads, head_size, 1, heads.size // head_size)
        return builder.to_sequence_shape(ggml.repeat(heads, head_size, group_size, heads.ne[2]), head_size, n_heads)

    qkv = ggml.silu(build_causal_conv(builder, qkv, weights, "ssm_conv1d"))
    q, k, v = split_features(qkv, key_width, key_width, value_width)
    v = builder.to_sequence_shape(v, head_size, n_heads)
    state = builder.create_recurrent_state("ssm", weights, head_size, head_size, n_heads)
    beta = ggml.sigmoid(beta)
    log_decay = builder.to_sequence_shape(builder.mask_padding(log_decay), 1, n_heads)
    beta = builder.to_sequence_shape(builder.mask_padding(beta), 1, n_heads)
    scan_result = ggml.gated_delta_net(normalize_heads(q), normalize_heads(k), v, log_decay, beta, state)
    y = builder.rms_norm(_unpack_scan_result(builder, scan_result, v, state), weights, "ssm_norm")
    return linear(ggml.swiglu(gate, builder.to_batch_shape(y)), weights, "ssm_out", builder.n_embd)


def _build_selective_scan(
    builder: Builder, weights: Weights, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, state_size: int
) -> Tensor:
    """Scan `x` with the state-space matrices `a`, `b` and `c` and the time step `dt`, and update the layer's state."""
    state = builder.create_recurrent_state("ssm", weights, state_size, *x.ne[:2])
    b = builder.to_sequence_shape(b, state_size, b.ne[0] // state_size)
    c = builder.to_sequence_shape(c, state_size, c.ne[0] // state_size)
    dt = builder.to_sequence_shape(builder.mask_padding(dt, _PADDING_TIME_STEP))
    return _unpack_scan_result(builder, ggml.ssm_scan(state, x, dt, a, b, c, builder.sequence_indices), x, state)


def _unpack_scan_result(builder: Builder, scan_result: Tensor, x: Tensor, state: Tensor) -> Tensor:
    """Write the tail of `scan_result` to `state`, and return the outputs that precede it in the shape of `x`."""
    builder.update_recurrent_state(state, ggml.view_1d(scan_result, state.size, x.size * scan_result.nb[0]))
    return ggml.reshape(ggml.view_1d(scan_result, x.size, 0), *x.ne)


def _split_interleaved(builder: Builder, x: Tensor, n_groups: int, *widths: Dim) -> list[Tensor]:
    """Split rows that hold `n_groups` repetitions of `widths`, and return each field concatenated over the groups."""
    groups = ggml.reshape(x, sum(widths), n_groups, *builder.batch_shape)
    return [builder.to_batch_shape(field) for field in split_features(groups, *widths)]


def _read_ssm_sizes(builder: Builder, *keys: str) -> list[int]:
    return [builder.hparams.get_size(f"ssm.{key}") for key in keys]


def _check_head_counts(builder: Builder, n_channels: int, n_heads: int, n_groups: int) -> None:
    if n_channels % n_heads or n_heads % n_groups:
        raise FormatError(
            f"{builder.hparams.file.path}: {n_channels} channels are not divisible into "
            f"{n_heads} heads (ssm.time_step_rank) in {n_groups} groups (ssm.group_count)"
        )
