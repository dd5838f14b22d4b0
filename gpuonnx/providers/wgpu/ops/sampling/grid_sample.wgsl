{% from "interpolate.wgsl" import interpolate %}
fn run(i: i32) {
    let plane = i / params.points;
    let point = plane / params.channels * params.points + i % params.points;
    var is_undefined = false;
{% for axis in range(rank) %}
    var given{{ axis }} = load_grid(point * {{ rank }} + {{ rank - 1 - axis }});
    is_undefined = is_undefined || is_nan(given{{ axis }});
{% if padding == "reflection" %}
    is_undefined = is_undefined || is_inf(given{{ axis }});
    given{{ axis }} -= 4.0 * round(given{{ axis }} * 0.25);
{% endif %}
    // The position's bulk is found in integers, in 512ths, so that its fraction stays accurate far along an axis.
    let scaled{{ axis }} = clamp(given{{ axis }}, -8.0, 8.0) * 256.0;
    let span{{ axis }} = params.size_{{ axis }} - params.align_corners;
    let bulk{{ axis }} = i32(round(scaled{{ axis }})) * span{{ axis }} + (params.size_{{ axis }} - 1) * 256;
    let rest{{ axis }} = (f32(bulk{{ axis }} & 511) + (scaled{{ axis }} - round(scaled{{ axis }})) * f32(span{{ axis }})) * 0x1p-9f;
    let whole{{ axis }} = (bulk{{ axis }} >> 9u) + i32(floor(rest{{ axis }}));
    let fraction{{ axis }} = rest{{ axis }} - floor(rest{{ axis }});
{% endfor %}
{{ interpolate(rank, width, padding) }}
    store_y(i, choose(value, not_a_number(), is_undefined));
}
