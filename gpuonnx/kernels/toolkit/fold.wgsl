// [outer, count, inner] to [outer, parts, inner]. Parts interleave, so that neighbours read neighbours.
fn run(i: i32) {
    let part = i / params.inner % params.parts;
    let first = i / params.inner / params.parts * params.count * params.inner + i % params.inner;
    var total = {{ identity }};
    for (var k = part; k < params.count; k += params.parts) {
        let x = load_x(first + k * params.inner);
        total = {{ combine }}(total, {{ term }});
    }
    store_partial(i, total);
}
