// [outer, size, inner] to [outer, count, inner]
fn run(i: i32) {
    let origin = i / params.inner % params.count * params.stride - params.before;
    let first = i / params.inner / params.count * params.size * params.inner + i % params.inner;
    var total = {{ identity }};
    var real_taps = 0;
    var padded_taps = 0;  // with ceil_mode, a window can reach beyond the padding too
    for (var tap = 0; tap < params.taps; tap++) {
        let at = origin + tap * params.dilation;
        padded_taps += i32(at < params.size + params.after);
        if at >= 0 && at < params.size {
            total = {{ combine }}(total, load_x(first + at * params.inner));
            real_taps++;
        }
    }
    store_y(i, total{% if divisor %} / f32({{ divisor }}){% endif %});
}
