{# The same operations for every WGSL type, named <operation>_<type>, so that one formula serves all. #}
{% for T in ["f32", "i32", "u32"] %}
fn add_{{ T }}(a: {{ T }}, b: {{ T }}) -> {{ T }} { return a + b; }
fn sub_{{ T }}(a: {{ T }}, b: {{ T }}) -> {{ T }} { return a - b; }
fn mul_{{ T }}(a: {{ T }}, b: {{ T }}) -> {{ T }} { return a * b; }
{% endfor %}

fn less_f32(a: f32, b: f32) -> bool { return a < b && !is_nan(a) && !is_nan(b); }
fn equal_f32(a: f32, b: f32) -> bool { return a == b && !is_nan(a) && !is_nan(b); }
fn max_f32(a: f32, b: f32) -> f32 { return choose(a, b, is_nan(b) || less_f32(a, b)); }
fn min_f32(a: f32, b: f32) -> f32 { return choose(a, b, is_nan(b) || less_f32(b, a)); }
fn neg_f32(a: f32) -> f32 { return with_sign(a, !is_negative(a)); }
fn abs_f32(a: f32) -> f32 { return with_sign(a, false); }

// GPUs multiply by the reciprocal, which is subnormal, and so lost, for the largest divisors.
fn div_f32(a: f32, b: f32) -> f32 {
    let scale = select(1.0, 0.25, abs(b) > 0x1p126f);
    return (a * scale) / (b * scale);
}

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

// A float as a mantissa and a separate exponent, so that no partial product overflows or vanishes.
fn unbounded_from_f32(x: f32) -> vec2u {
    let is_plain = is_finite(x) && magnitude_bits(x) != 0u;
    let mantissa = with_sign(f32(mantissa_of(x)) * 0x1p-23f, is_negative(x));
    return select(vec2u(bitcast<u32>(x), 0u), vec2u(bitcast<u32>(mantissa), u32(exponent_of(x) + 23)), is_plain);
}
fn f32_from_unbounded(x: vec2u) -> f32 { return times_power_of_two(from_bits(x.x), i32(x.y)); }
fn mul_unbounded(a: vec2u, b: vec2u) -> vec2u {
    let product = unbounded_from_f32(from_bits(a.x) * from_bits(b.x));
    return vec2u(product.x, u32(clamp(i32(product.y + a.y + b.y), -0x20000000, 0x20000000)));
}

{% for T in ["i32", "u32"] %}
fn less_{{ T }}(a: {{ T }}, b: {{ T }}) -> bool { return a < b; }
fn equal_{{ T }}(a: {{ T }}, b: {{ T }}) -> bool { return a == b; }
fn neg_{{ T }}(a: {{ T }}) -> {{ T }} { return {{ T }}(0) - a; }
{% endfor %}

// Drivers disagree on a zero divisor, and some trap on the one quotient that overflows.
fn div_i32(a: i32, b: i32) -> i32 {
    let quotient = i32(div_u32(u32(abs_i32(a)), u32(abs_i32(b))));
    return select(quotient, neg_i32(quotient), (a < 0) != (b < 0));
}
fn div_u32(a: u32, b: u32) -> u32 { return select(a / max(b, 1u), 0u, b == 0u); }

fn less_bool(a: bool, b: bool) -> bool { return !a && b; }
fn equal_bool(a: bool, b: bool) -> bool { return a == b; }

{% for T in ["int64", "uint64"] %}
fn add_{{ T }}(a: vec2u, b: vec2u) -> vec2u { return a + b + vec2u(0u, u32(a.x + b.x < a.x)); }
fn sub_{{ T }}(a: vec2u, b: vec2u) -> vec2u { return a - b - vec2u(0u, u32(a.x < b.x)); }
fn mul_{{ T }}(a: vec2u, b: vec2u) -> vec2u { return vec2u(a.x * b.x, high_product(a.x, b.x) + a.x * b.y + a.y * b.x); }
fn neg_{{ T }}(a: vec2u) -> vec2u { return sub_{{ T }}(vec2u(), a); }
fn equal_{{ T }}(a: vec2u, b: vec2u) -> bool { return all(a == b); }
{% endfor %}
fn less_int64(a: vec2u, b: vec2u) -> bool { return i32(a.y) < i32(b.y) || (a.y == b.y && a.x < b.x); }
fn less_uint64(a: vec2u, b: vec2u) -> bool { return a.y < b.y || (a.y == b.y && a.x < b.x); }

fn high_product(a: u32, b: u32) -> u32 {
    let low = vec2u(a, b) & vec2u(0xffffu);
    let high = vec2u(a, b) >> vec2u(16u);
    let middle = high.x * low.y + ((low.x * low.y) >> 16u);
    return high.x * high.y + (middle >> 16u) + ((low.x * high.y + (middle & 0xffffu)) >> 16u);
}

fn div_uint64(a: vec2u, b: vec2u) -> vec2u {
    if (a.y | b.y) == 0u || (b.x | b.y) == 0u {
        return vec2u(div_u32(a.x, b.x), 0u);
    }
    // Long division: the dividend's bits leave at the top as the quotient's enter at the bottom.
    var bits = a;
    var rest = vec2u();
    for (var turn = 0; turn < 64; turn++) {
        let carried = rest.y >= 0x80000000u;
        rest = add_uint64(rest, rest) | vec2u(bits.y >> 31u, 0u);
        bits = add_uint64(bits, bits);
        if carried || !less_uint64(rest, b) {
            rest = sub_uint64(rest, b);
            bits.x |= 1u;
        }
    }
    return bits;
}

fn div_int64(a: vec2u, b: vec2u) -> vec2u {
    let quotient = div_uint64(abs_int64(a), abs_int64(b));
    return select(quotient, neg_int64(quotient), i32(a.y ^ b.y) < 0);
}

{% for T in ["i32", "u32", "int64", "uint64", "bool"] %}
fn max_{{ T }}(a: {{ T }}, b: {{ T }}) -> {{ T }} { return select(a, b, less_{{ T }}(a, b)); }
fn min_{{ T }}(a: {{ T }}, b: {{ T }}) -> {{ T }} { return select(a, b, less_{{ T }}(b, a)); }
{% endfor %}
{% for T in ["i32", "u32", "int64", "uint64"] %}
fn abs_{{ T }}(a: {{ T }}) -> {{ T }} { return select(a, neg_{{ T }}(a), less_{{ T }}(a, {{ T }}())); }
{% endfor %}
