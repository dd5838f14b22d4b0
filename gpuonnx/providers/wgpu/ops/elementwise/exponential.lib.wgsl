{% from "macros.wgsl" import polynomial %}
{# WGSL leaves its functions undefined at NaN, at infinities and outside their domains; ONNX does not.
   Near their zeros, WGSL's are accurate only in absolute terms. #}
fn exponential(x: f32) -> f32 { return keep_nan(x, exp(clamp(x, -200.0, 200.0))); }

fn exp_minus_one(x: f32) -> f32 {
    let series = x * ({{ polynomial("x", [1, 1/2, 1/6, 1/24, 1/120, 1/720, 1/5040, 1/40320]) }});
    return keep_nan(x, choose(exponential(x) - 1.0, series, abs(x) < 0.5));
}

// log((1 + s) / (1 - s)), for |s| < 0.18.
fn log_of_ratio(s: f32) -> f32 {
    let square = s * s;
    return s * ({{ polynomial("square", [2, 2/3, 2/5, 2/7, 2/9]) }});
}

fn logarithm(x: f32) -> f32 { return scaled_logarithm(x, 0); }

// log(x * 2^exponent).
fn scaled_logarithm(x: f32, exponent: i32) -> f32 {
    let whole = f32(mantissa_of(x));
    // Adding the distance from the root of a half to 1 makes the fraction lie between that root and twice it.
    let shift = i32((bitcast<u32>(whole) + 0x4afb0du) >> 23u) - 127;
    let fraction = from_bits(bitcast<u32>(whole) - (u32(shift) << 23u));
    let result = f32(exponent_of(x) + shift + exponent) * 0.69314718056 + log_of_ratio((fraction - 1.0) / (fraction + 1.0));
    let outside = choose(choose(x, not_a_number(), is_negative(x)), from_bits(0xff800000u), magnitude_bits(x) == 0u);
    return choose(result, outside, bitcast<u32>(x) - 1u >= 0x7f7fffffu);
}

fn log_one_plus(x: f32) -> f32 {
    let near = choose(log_of_ratio(x / (2.0 + x)), x, abs(x) < 1e-10);  // half of x may be subnormal
    return choose(logarithm(1.0 + x), near, less_f32(abs(x), 0.29));
}

// log(exp(a) + exp(b)).
fn log_add_exp_f32(a: f32, b: f32) -> f32 {
    let peak = max_f32(a, b);
    return choose(peak, peak + log_one_plus(exponential(-abs(a - b))), is_finite(peak));
}

fn logistic(x: f32) -> f32 {
    let small = exponential(-abs(x));
    return keep_nan(x, choose(1.0, small, is_negative(x)) / (1.0 + small));
}

fn hyperbolic_tangent(x: f32) -> f32 {
    let grown = exp_minus_one(2.0 * min(abs(x), 10.0));
    return keep_nan(x, with_sign(select(grown / (grown + 2.0), 1.0, abs(x) > 9.0), is_negative(x)));
}

// Finite a little beyond where exp overflows.
fn half_exponential(x: f32) -> f32 { return keep_nan(x, exp2(clamp(x, -200.0, 200.0) * 1.44269504089 - 1.0)); }

fn hyperbolic_cosine(x: f32) -> f32 { return half_exponential(x) + half_exponential(-x); }

fn hyperbolic_sine(x: f32) -> f32 {
    let square = x * x;
    let series = x * ({{ polynomial("square", [1, 1/6, 1/120, 1/5040, 1/362880]) }});
    return choose(half_exponential(x) - half_exponential(-x), series, less_f32(abs(x), 1.0));
}

fn area_sine(x: f32) -> f32 {
    let size = abs_f32(x);
    let near = log_one_plus(size + size * size / (1.0 + sqrt(1.0 + size * size)));
    return with_sign(choose(logarithm(size) + 0.69314718056, near, less_f32(size, 1e4)), is_negative(x));
}

fn area_cosine(x: f32) -> f32 {
    let excess = x - 1.0;
    let near = log_one_plus(excess + sqrt(excess * (x + 1.0)));
    return choose(choose(logarithm(x) + 0.69314718056, near, less_f32(x, 1e4)), not_a_number(), x < 1.0);
}

fn area_tangent(x: f32) -> f32 {
    let size = abs_f32(x);
    let outside = choose(not_a_number(), infinity(), equal_f32(size, 1.0));
    return with_sign(choose(outside, 0.5 * log_one_plus(2.0 * size / (1.0 - size)), less_f32(size, 1.0)), is_negative(x));
}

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
