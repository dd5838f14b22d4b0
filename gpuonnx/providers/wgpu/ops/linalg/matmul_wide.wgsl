{% from "macros.wgsl" import coordinates, offset %}
// One element to a thread. Products wrap alike whether they are signed or not.
fn run(i: i32) {
{{ coordinates("at", "i / params.columns / params.rows", "batch", rank) }}
    let a_first = i / params.columns % params.rows * params.a_stride_0{{ offset("at", "a_batch", rank) }};
    let b_first = i % params.columns * params.b_stride_1{{ offset("at", "b_batch", rank) }};
    var total = load_result(i);
    for (var k = params.start; k < params.end; k++) {
        let a = load_a(a_first + k * params.a_stride_1);
        let b = load_b(b_first + k * params.b_stride_0);
        total = add_uint64(total, mul_uint64(a, b));
    }
    store_result(i, total);
}
