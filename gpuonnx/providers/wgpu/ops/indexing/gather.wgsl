// [outer, size, inner] to [outer, count, inner]
fn run(i: i32) {
    let row = i / params.inner;
    let index = from_start(i32_from_{{ I }}(load_indices(row % params.count)), params.size);
{% if fills %}
    if index >= params.size {
        store_y(i, load_fill(0));
        return;
    }
{% endif %}
    store_y(i, load_x((row / params.count * params.size + index) * params.inner + i % params.inner));
}
