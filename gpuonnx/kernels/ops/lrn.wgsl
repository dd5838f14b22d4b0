// X is [batch, channels, inner].
fn run(i: i32) {
    let channel = i / params.inner % params.channels;
    var squares = 0.0;
    for (var k = -min(params.before, channel); k <= min(params.after, params.channels - 1 - channel); k++) {
        squares += squared(load_x(i + k * params.inner));
    }
    store_y(i, div_f32(load_x(i), power(params.bias + params.weight * squares, params.beta)));
}
