// [outer, size, inner] to [outer, count, inner]
fn run(i: i32) {
    let row = i / params.inner;
    let index = i32_from_{{ I }}(load_indices(row % params.count));
    let source_row = row / params.count * params.size + select(index, index + params.size, index < 0);
    store_y(i, load_x(source_row * params.inner + i % params.inner));
}
