fn run(i: i32) {
    let row = i / params.length;
    let n = i % params.length;
    let reflected = params.mirrored != 0 && 2 * n > params.length;
    let sample = select(n, params.length - n, reflected);
    var z = vec2f();
    if sample < params.available {
        let first = row / params.inner * params.stride_0 + row % params.inner * params.stride_1;
        z = x_at(first + sample * params.stride_2);
        z.y = select(z.y, -z.y, reflected);
{% if parts | length > 1 %}
        z = complex_product(z, weights_at(n));
{% endif %}
    }
    // Which bins an infinity leaves infinite, and which NaN, would depend on the order of the sums.
    let is_nonfinite = max(magnitude_bits(z.x), magnitude_bits(z.y)) >= 0x7f800000u;
    store_rows(2 * i, choose(z.x, not_a_number(), is_nonfinite));
    store_rows(2 * i + 1, choose(z.y, not_a_number(), is_nonfinite));
}
{% for name, count in parts %}

fn {{ name }}_at(at: i32) -> vec2f {
{% if count == 2 %}
    return vec2(load_{{ name }}(2 * at), load_{{ name }}(2 * at + 1));
{% else %}
    return vec2(load_{{ name }}(at), 0.0);
{% endif %}
}
{% endfor %}
