// The product of two (32-bit fraction, exponent) pairs, each fraction in [1/2, 1).
fn long_product(a: vec2u, b: vec2u) -> vec2u {
    let high = high_product(a.x, b.x);
    let spare = 1u - (high >> 31u);
    return vec2u(high << spare, a.y + b.y - spare);
}

// By squaring, with eight more bits than float32, since each squaring doubles the error so far.
fn repeated_product(size: f32, count: i32) -> f32 {
    let spare = countLeadingZeros(mantissa_of(size));
    var square = vec2u(mantissa_of(size) << spare, u32(exponent_of(size) + 32) - spare);
    var total = vec2u(0x80000000u, 1u);
    for (var bits = u32(abs(count)); bits != 0u; bits >>= 1u) {
        total = select(total, long_product(total, square), (bits & 1u) == 1u);
        square = long_product(square, square);
    }
    let exponent = i32(total.y) - 32;
    return times_power_of_two(select(f32(total.x), 1.0 / f32(total.x), count < 0), select(exponent, -exponent, count < 0));
}

// C's pow. WGSL's gives NaN for a negative base, and is inexact for whole numbers.
fn power(base: f32, exponent: f32) -> f32 {
    let size = abs(base);
    let is_whole = floor(exponent) == exponent;
    if magnitude_bits(exponent) == 0u || bitcast<u32>(base) == 0x3f800000u {
        return 1.0;
    }
    if is_nan(base) || is_nan(exponent) || (base < 0.0 && !is_whole && !is_inf(base)) {
        return not_a_number();
    }
    var result = 1.0;
    if size == 0.0 || is_inf(base) || is_inf(exponent) {
        result = choose(choose(0.0, infinity(), (size > 1.0) == (exponent > 0.0)), 1.0, size == 1.0);
    } else if is_whole && abs(exponent) <= 1024.0 {
        result = repeated_product(size, i32(exponent));
    } else if size != 1.0 {
        result = exponential(exponent * logarithm(size));
    }
    let is_odd = is_whole && floor(exponent * 0.5) != exponent * 0.5;
    return with_sign(result, is_odd && is_negative(base));
}

{% for T in ["i32", "u32", "int64", "uint64"] %}
fn integer_power_{{ T }}(base: {{ T }}, exponent: vec2u, negative: bool) -> {{ T }} {
    let one = {{ T }}_from_i32(1);
    if negative && !equal_{{ T }}(abs_{{ T }}(base), one) {
        return {{ T }}();
    }
    var result = one;
    var square = base;
    for (var bits = exponent; (bits.x | bits.y) != 0u; bits = vec2u((bits.x >> 1u) | (bits.y << 31u), bits.y >> 1u)) {
        result = select(result, mul_{{ T }}(result, square), (bits.x & 1u) == 1u);
        square = mul_{{ T }}(square, square);
    }
    return result;
}
{% endfor %}

// C's fmod, which is exact: long division of the mantissas. WGSL's % rounds the quotient.
fn truncated_mod_f32(a: f32, b: f32) -> f32 {
    if !is_finite(a) || is_nan(b) || magnitude_bits(b) == 0u {
        return not_a_number();
    }
    if magnitude_bits(a) < magnitude_bits(b) {
        return a;
    }
    var rest = mantissa_of(a) % mantissa_of(b);
    for (var left = exponent_of(a) - exponent_of(b); left > 0; left -= 8) {
        rest = (rest << u32(min(left, 8))) % mantissa_of(b);
    }
    return with_sign(times_power_of_two(f32(rest), exponent_of(b)), is_negative(a));
}

fn floored_mod_f32(a: f32, b: f32) -> f32 {
    let rest = truncated_mod_f32(a, b);
    if magnitude_bits(rest) == 0u {
        return with_sign(0.0, is_negative(b));
    }
    return choose(rest, rest + b, is_negative(rest) != is_negative(b));
}

{% for T in ["i32", "u32", "int64", "uint64"] %}
fn truncated_mod_{{ T }}(a: {{ T }}, b: {{ T }}) -> {{ T }} { return sub_{{ T }}(a, mul_{{ T }}(b, div_{{ T }}(a, b))); }

fn floored_mod_{{ T }}(a: {{ T }}, b: {{ T }}) -> {{ T }} {
    let rest = truncated_mod_{{ T }}(a, b);
    let signs_differ = less_{{ T }}(rest, {{ T }}()) != less_{{ T }}(b, {{ T }}());
    return select(rest, add_{{ T }}(rest, b), signs_differ && bool_from_{{ T }}(rest));
}

fn sign_{{ T }}(x: {{ T }}) -> {{ T }} { return {{ T }}_from_i32(i32(less_{{ T }}({{ T }}(), x)) - i32(less_{{ T }}(x, {{ T }}()))); }
{% endfor %}
fn sign_f32(x: f32) -> f32 { return keep_nan(x, with_sign(f32(magnitude_bits(x) != 0u), is_negative(x))); }

// Every integer type is shifted as 64 bits and narrowed. WGSL would take the count modulo 32.
fn shift_left(x: vec2u, count: vec2u) -> vec2u {
    let n = count.x & 31u;
    let shifted = vec2u(x.x << n, (x.y << n) | ((x.x >> 1u) >> (31u - n)));
    return select(select(shifted, vec2u(0u, shifted.x), count.x >= 32u), vec2u(), count.y != 0u || count.x >= 64u);
}

fn shift_right(x: vec2u, count: vec2u, negative: bool) -> vec2u {
    let n = count.x & 31u;
    let fill = vec2u(select(0u, 0xffffffffu, negative));
    let bits = x ^ fill;
    let shifted = vec2u((bits.x >> n) | ((bits.y << 1u) << (31u - n)), bits.y >> n);
    return fill ^ select(select(shifted, vec2u(shifted.y, 0u), count.x >= 32u), vec2u(), count.y != 0u || count.x >= 64u);
}
