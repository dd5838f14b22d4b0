// One pass of Stockham's FFT: `radix` transforms of length `done` become one of length `span`.
fn run(i: i32) {
    let span = params.done * params.radix;
    let at = i % params.length;
    let bin = at % span;
    let first = i - at + at / span * params.done + bin % params.done;
    var total = vec2f();
    var turn = 0;
    for (var part = 0; part < params.radix; part++) {
        let x = 2 * (first + part * (params.length / params.radix));
        let w = 2 * turn * (params.length / span);
        total += complex_product(vec2(load_x(x), load_x(x + 1)), vec2(load_twiddles(w), load_twiddles(w + 1)));
        turn += bin - select(0, span, turn + bin >= span);
    }
    store_result(2 * i, total.x);
    store_result(2 * i + 1, total.y);
}
