{% from "macros.wgsl" import polynomial %}
{# WGSL's sin and cos are specified only within ±π, and its inverse functions may err by 4e-4. #}
// |x| as (rest, quarter turns), with |rest| <= pi/4. It multiplies by 2/pi in integers (Payne and Hanek),
// taking only the 96 bits that decide the product's last two whole bits and its fraction.
fn quarter_turns(x: f32) -> vec2f {
    if abs(x) < 0.78 {
        return vec2f(abs(x), 0.0);
    }
    var digits = array(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu);
    let first = u32(exponent_of(x) + 30);
    let word = first >> 5u;
    let leading = vec3u(digits[word], digits[word + 1u], digits[word + 2u]);
    let trailing = vec3u(leading.yz, digits[word + 3u]);
    let window = (leading << vec3u(first & 31u)) | ((trailing >> vec3u(1u)) >> vec3u(31u - (first & 31u)));
    let mantissa = mantissa_of(x);
    let product = add_uint64(mul_uint64(window.yx, vec2u(mantissa, 0u)), vec2u(high_product(window.z, mantissa), 0u));
    let turns = (product.y + 0x20000000u) >> 30u;
    return vec2f(f32_from_int64(product - vec2u(0u, turns << 30u)) * (1.57079632679 * 0x1p-62), f32(turns));
}

fn sine_after_turns(angle: vec2f, more: u32) -> f32 {
    let turns = u32(angle.y) + more;
    let square = angle.x * angle.x;
    let odd = angle.x * ({{ polynomial("square", [1, -1/6, 1/120, -1/5040, 1/362880]) }});
    let even = {{ polynomial("square", [1, -1/2, 1/24, -1/720, 1/40320, -1/3628800]) }};
    return select(odd, even, (turns & 1u) != 0u) * select(1.0, -1.0, (turns & 2u) != 0u);
}

fn sine(x: f32) -> f32 {
    return choose(not_a_number(), sine_after_turns(quarter_turns(x), select(0u, 2u, is_negative(x))), is_finite(x));
}

fn cosine(x: f32) -> f32 { return choose(not_a_number(), sine_after_turns(quarter_turns(x), 1u), is_finite(x)); }

fn tangent(x: f32) -> f32 {
    let angle = quarter_turns(x);
    let ratio = sine_after_turns(angle, select(0u, 2u, is_negative(x))) / sine_after_turns(angle, 1u);
    return choose(not_a_number(), ratio, is_finite(x));
}

// The angle of a point in the first quadrant, measured from the nearest multiple of pi/4.
fn angle_of(rise: f32, advance: f32) -> f32 {
    var base = 0.0;
    var slope = vec2f(rise, advance);
    if rise > 2.41421356 * advance {
        base = 1.57079632679;
        slope = vec2f(-advance, rise);
    } else if rise > 0.41421356 * advance {
        base = 0.78539816340;
        slope = vec2f(rise - advance, rise + advance);
    }
    let t = slope.x / slope.y;
    let square = t * t;
    return base + t * ({{ polynomial("square", [1, -1/3, 1/5, -1/7, 1/9, -1/11, 1/13, -1/15, 1/17]) }});
}

fn arc_tangent(x: f32) -> f32 { return keep_nan(x, with_sign(angle_of(min(abs(x), 1e30), 1.0), is_negative(x))); }

fn arc_sine(x: f32) -> f32 {
    let angle = angle_of(abs(x), sqrt(1.0 - x) * sqrt(1.0 + x));
    return choose(with_sign(angle, is_negative(x)), not_a_number(), magnitude_bits(x) > 0x3f800000u);
}

fn arc_cosine(x: f32) -> f32 {
    return choose(2.0 * angle_of(sqrt(1.0 - x), sqrt(1.0 + x)), not_a_number(), magnitude_bits(x) > 0x3f800000u);
}
