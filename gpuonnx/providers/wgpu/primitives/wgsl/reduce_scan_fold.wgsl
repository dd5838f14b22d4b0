// [outer, count, inner] to [outer, parts, inner]. Parts interleave, so that neighbours read neighbours.
fn run(i: i32) {
    let part = i / params.inner % params.parts;
    let outer = i / params.inner / params.parts;
    let first = outer * params.count * params.inner + i % params.inner;
{% for name in given %}
    let {{ name }} = load_{{ name }}(outer * params.inner + i % params.inner);
{% endfor %}
    var total = {{ how.identity }};
    for (var k = part; k < params.count; k += params.parts) {
        let x = load_x(first + k * params.inner);
        total = {{ how.combine }}(total, {{ how.term }});
    }
    store_partial(i, {{ how.finish }});
}
