fn clip_to_unit(x: f32) -> f32 { return keep_nan(x, clamp(x, 0.0, 1.0)); }

fn soft_plus(x: f32) -> f32 { return log_add_exp_f32(x, 0.0); }

fn gelu_by_erf(x: f32) -> f32 { return 0.5 * x * (1.0 + error_function(x * 0.70710678119)); }

// (1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel.
fn gelu_by_tanh(x: f32) -> f32 { return x * logistic(1.59576912161 * (x + 0.044715 * x * x * x)); }

fn soft_shrink(x: f32, lambd: f32, bias: f32) -> f32 {
    return choose(choose(0.0, x - bias, less_f32(lambd, x)), x + bias, less_f32(x, -lambd));
}
