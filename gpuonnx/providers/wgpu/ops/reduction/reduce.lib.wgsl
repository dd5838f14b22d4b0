// The exponent of a power of two near `peak`.
fn unit_exponent(peak: f32) -> i32 { return exponent_of(peak) + 23; }

// `x` over that power of two, so that it can be squared and summed within float32's range.
fn in_units(x: f32, peak: f32) -> f32 {
    let units = times_power_of_two(f32(mantissa_of(x)), exponent_of(x) - unit_exponent(peak));
    return choose(x, with_sign(units, is_negative(x)), is_finite(x));
}

fn squared(x: f32) -> f32 { return x * x; }

// sqrt(rms² + epsilon), also where the square would leave float32's range.
fn padded_deviation(rms: f32, epsilon: f32) -> f32 {
    return choose(square_root(rms * rms + epsilon), rms, rms > 1e18 || epsilon == 0.0);
}

{% for T in ["int64", "uint64"] %}
// (quotients * count + rests) / count, truncated, without forming that sum.
fn integer_mean_{{ T }}(quotients: vec2u, rests: vec2u, count: vec2u) -> vec2u {
    let floored = add_{{ T }}(quotients, div_{{ T }}(sub_{{ T }}(rests, floored_mod_{{ T }}(rests, count)), count));
    let is_inexact = bool_from_{{ T }}(truncated_mod_{{ T }}(rests, count));
    return add_{{ T }}(floored, vec2u(u32(is_inexact && less_{{ T }}(floored, vec2u())), 0u));
}
{% endfor %}
