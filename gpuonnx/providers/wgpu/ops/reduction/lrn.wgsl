// X is [batch, channels, inner]. A second sum, scaled by 2^-160, serves where the first overflows.
fn run(i: i32) {
    let channel = i / params.inner % params.channels;
    var squares = vec2f();
    for (var k = -min(params.before, channel); k <= min(params.after, params.channels - 1 - channel); k++) {
        let x = load_x(i + k * params.inner);
        squares += vec2f(squared(x), squared(times_power_of_two(x, -80)));
    }
    let x = load_x(i);
    var y = div_f32(x, power(params.bias + params.weight * squares.x, params.beta));
    if is_inf(squares.x) && is_finite(squares.y) && params.weight > 0.0 {
        let exponent = 80.0 - 160.0 * params.beta;
        let scaled = times_power_of_two(x, -80) / power(params.weight * squares.y, params.beta);
        y = times_power_of_two(scaled * exp2(fract(exponent)), i32(floor(exponent)));
    }
    store_y(i, y);
}
