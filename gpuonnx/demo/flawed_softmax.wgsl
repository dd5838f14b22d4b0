@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if i32(id.x) >= params.rows {
        return;
    }
    let first = i32(id.x) * params.width;
    let end = first + params.width;

    var peak = x[first];
    for (var at = first; at < end; at++) {
        peak = max(peak, x[at]);
    }

    // THE FLAW: the last `width % 4` elements never reach the sum.
    var total = 0.0;
    for (var at = first; at + 4 <= end; at += 4) {
        total += dot(exp(vec4(x[at], x[at + 1], x[at + 2], x[at + 3]) - peak), vec4(1.0));
    }

    for (var at = first; at < end; at++) {
        y[at] = exp(x[at] - peak) / total;
    }
}
