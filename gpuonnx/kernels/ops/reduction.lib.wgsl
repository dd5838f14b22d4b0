// The exponent of a power of two near `peak`, whose reciprocal is a normal float too.
fn unit_exponent(peak: f32) -> i32 { return min(exponent_of(peak) + 23, 126); }

fn square_in_units(x: f32, peak: f32) -> f32 {
    let units = times_power_of_two(f32(mantissa_of(x)), exponent_of(x) - unit_exponent(peak));
    return choose(abs_f32(x), units * units, is_finite(x));
}
