// a / b, correctly rounded, by long division. A GPU's own may err by 2.5 ulp, and so break a tie the wrong way.
fn exact_quotient(a: f32, b: f32) -> f32 {
    if !is_finite(a) || !is_finite(b) || magnitude_bits(a) == 0u || magnitude_bits(b) == 0u {
        return div_f32(a, b);
    }
    let spare = countLeadingZeros(vec2u(mantissa_of(a), mantissa_of(b))) - vec2u(8u);
    let divisor = mantissa_of(b) << spare.y;
    var rest = mantissa_of(a) << spare.x;
    var bits = 0u;
{% for _ in range(4) %}
    bits = (bits << 7u) + (rest << 7u) / divisor;
    rest = (rest << 7u) % divisor;
{% endfor %}
    let exponent = exponent_of(a) - exponent_of(b) + i32(spare.y) - i32(spare.x) - 28;
    return with_sign(times_power_of_two(f32(bits | u32(rest != 0u)), exponent), is_negative(a) != is_negative(b));
}

// ONNX does not say what NaN becomes. Here, as in onnxruntime, it is the least value.
fn quantized(x: f32, zero: i32, least: i32, greatest: i32) -> i32 {
    return select(clamp(i32(round(clamp(x, -1e6, 1e6))) + zero, least, greatest), least, is_nan(x));
}

fn dynamic_scale(least: f32, greatest: f32) -> f32 {
    let span = max_f32(greatest, 0.0) - min_f32(least, 0.0);
    return choose(exact_quotient(span, 255.0), 1.0, magnitude_bits(span) == 0u);
}
