// One time step of one hidden unit. `i` counts through [direction, batch, hidden], as the states do.
var<private> way: i32;
var<private> x_at: i32;
var<private> h_at: i32;
var<private> bias_at: i32;

fn run(i: i32) {
    let unit = i % params.hidden;
    let sample = i / params.hidden % params.batch;
    way = i / params.hidden / params.batch;
    let steps = load_lengths(sample);
    if params.step >= steps {
        return;
    }
    let time = select(params.step, steps - 1 - params.step, way == params.backward_way);
    let x_row = way * params.steps * params.batch + time * params.x_stride_0 + sample * params.x_stride_1;
    x_at = x_row * params.width + unit;
    h_at = i / params.hidden * params.width + unit;
    bias_at = way * 2 * params.width + unit;

{% if stage == "reset" %}
    store_reset(i, f(clipped(gate(1))) * load_hidden(i));
{% else %}
{% if stage == "RNN" %}
    let result = f(clipped(gate(0)));
{% elif stage == "LSTM" %}
    let peephole = way * 3 * params.hidden + unit;
    let old = load_cell(i);
    let input_gate = f(clipped(gate(0) + load_peepholes(peephole) * old));
    var keep = 1.0 - input_gate;
    if params.input_forget == 0 {
        keep = f(clipped(gate(2) + load_peepholes(peephole + 2 * params.hidden) * old));
    }
    let cell = keep * old + input_gate * g(clipped(gate(3)));
    store_cell(i, cell);
    let result = f(clipped(gate(1) + load_peepholes(peephole + params.hidden) * cell)) * h(cell);
{% else %}
{% if stage == "GRU" %}
    let recalled = f(clipped(gate(1))) * hidden_part(2);
{% else %}
    let recalled = load_from_reset(i) + load_bias(bias_at + params.width + 2 * params.hidden);
{% endif %}
    let keep = f(clipped(gate(0)));
    let result = (1.0 - keep) * g(clipped(input_part(2) + recalled)) + keep * load_hidden(i);
{% endif %}
    store_hidden(i, result);
    store_y(time * params.y_stride_0 + way * params.y_stride_1 + sample * params.y_stride_2 + unit, result);
{% endif %}
}

fn input_part(index: i32) -> f32 {
    return load_from_x(x_at + index * params.hidden) + load_bias(bias_at + index * params.hidden);
}

fn hidden_part(index: i32) -> f32 {
    return load_from_h(h_at + index * params.hidden) + load_bias(bias_at + params.width + index * params.hidden);
}

fn gate(index: i32) -> f32 { return input_part(index) + hidden_part(index); }

fn clipped(x: f32) -> f32 { return min_f32(max_f32(x, -params.clip), params.clip); }
{% set each = formulas[0] | length %}
{% for role in range(each) %}

fn {{ "fgh"[role] }}(x: f32) -> f32 {
{% for own in formulas %}
    if way == {{ loop.index0 }} {
        let alpha = params.alpha_{{ loop.index0 * each + role }};
        let beta = params.beta_{{ loop.index0 * each + role }};
        return {{ own[role] }};
    }
{% endfor %}
    return x;
}
{% endfor %}
