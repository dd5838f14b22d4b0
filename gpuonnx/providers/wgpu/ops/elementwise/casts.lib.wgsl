{# Floats of 8 bits or fewer. `format` is (bits, mantissa bits, exponent bias, code of the largest value). #}
// Codes above the largest value are NaN, but for infinity's. So is the negative zero of some formats.
fn decode_narrow(code: u32, format: vec4i, inf_code: i32, nan_code: i32) -> f32 {
    let sign_bit = 1u << u32(format.x - 1);
    let size = i32(code & (sign_bit - 1u));
    let biased = max(size >> u32(format.y), 1);
    var value = times_power_of_two(f32(size - ((biased - 1) << u32(format.y))), biased - format.z - format.y);
    value = choose(value, choose(not_a_number(), infinity(), size == inf_code), size > format.w);
    return choose(with_sign(value, (code & sign_bit) != 0u), not_a_number(), i32(code) == nan_code);
}

// Rounds to nearest even. Values beyond the largest get the code `beyond`.
fn encode_narrow(x: f32, format: vec4i, beyond: i32, nan_code: i32) -> u32 {
    let sign_bit = 1 << u32(format.x - 1);
    let biased = max(exponent_of(x) + 23 + format.z, 1);
    let steps = times_power_of_two(f32(mantissa_of(x)), exponent_of(x) - biased + format.z + format.y);
    let rounded = i32(round(steps)) + ((biased - 1) << u32(format.y));
    let size = select(select(rounded, beyond, rounded > format.w), nan_code, is_nan(x));
    let is_signed = size != 0 || nan_code != sign_bit;
    return u32(size | select(0, sign_bit, is_negative(x) && is_signed));
}
