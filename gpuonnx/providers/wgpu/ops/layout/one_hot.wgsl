// [outer, inner] to [outer, depth, inner]
fn run(i: i32) {
    let row = i / params.inner;
    let given = load_indices(row / params.depth * params.inner + i % params.inner);
    let index = int64_from_{{ I }}(given);
    let own = row % params.depth;
    let from_end = params.wraps != 0 && equal_int64(index, int64_from_i32(own - params.depth));
    var on = equal_int64(index, int64_from_i32(own)) || from_end;
{% if I == "f32" %}
    on = on && less_f32(abs_f32(given), 0x1p31f);  // converting NaN or a huge value may give any integer
{% endif %}
    store_y(i, load_values(i32(on)));
}
