"""Small kernels of one shader, for tests."""

import gpuonnx

IDS = "@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_index) lane: u32"


def shader(body, declarations="", x="read", element="f32", size=64):
    return f"""
    @group(0) @binding(0) var<storage, {x}> x: array<{element}>;
    @group(0) @binding(1) var<storage, read_write> y: array<{element}>;
    {declarations}
    @compute @workgroup_size({size})
    fn main({IDS}) {{
        let i = id.x;
        let n = u32(params.n);
        {body}
    }}"""


def unary(wgsl, op_type="Relu", domain="", reference=None):
    """An invocation for each element, rounded up to whole workgroups of 64."""

    @gpuonnx.kernel(domain, op_type, reference=reference)
    def function(ctx, x):
        y = ctx.empty(x.shape, x.dtype)
        ctx.dispatch(wgsl, [x, y], (x.size + 63) // 64, params={"n": x.size})
        return y

    return function
