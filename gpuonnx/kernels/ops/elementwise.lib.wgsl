{# WGSL leaves its functions undefined at NaN, at infinities and outside their domains; ONNX does not. #}
fn exponential(x: f32) -> f32 { return keep_nan(x, exp(clamp(x, -200.0, 200.0))); }

fn square_root(x: f32) -> f32 { return choose(choose(sqrt(x), x, is_inf(x)), not_a_number(), x < 0.0 || is_nan(x)); }

fn error_function(x: f32) -> f32 {
    let size = min(abs(x), 5.0);
    let s = size * size;
    // The Taylor series keeps small values accurate relative to themselves.
    let series = 1.0 + s * (-1.0 / 3.0 + s * (0.1 + s * (-1.0 / 42.0 + s * (1.0 / 216.0 - s / 1320.0))));
    // Abramowitz and Stegun, formula 7.1.26.
    let t = 1.0 / (1.0 + 0.3275911 * size);
    let tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let result = select(1.0 - tail * exp(-s), 1.1283791671 * size * series, size < 0.5);
    return keep_nan(x, with_sign(result, is_negative(x)));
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
    } else if is_whole && abs(exponent) <= 64.0 {
        var square = select(size, div_f32(1.0, size), exponent < 0.0);
        for (var bits = u32(abs(exponent)); bits != 0u; bits >>= 1u) {
            result *= select(1.0, square, (bits & 1u) == 1u);
            square *= square;
        }
    } else if size != 1.0 {
        result = exp2(clamp(exponent * log2(size), -200.0, 200.0));
    }
    let is_odd = is_whole && floor(exponent * 0.5) != exponent * 0.5;
    return with_sign(result, is_odd && is_negative(base));
}

{% for T in ["i32", "u32", "int64", "uint64"] %}
fn whole_power_{{ T }}(base: {{ T }}, exponent: vec2u) -> {{ T }} {
    let one = {{ T }}_from_i32(1);
    if i32(exponent.y) < 0 && !equal_{{ T }}(abs_{{ T }}(base), one) {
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
