{% from "macros.wgsl" import coordinates %}
{% from "interpolate.wgsl" import interpolate %}
// The result is [batch, channels, taps, points]: what each tap of each window reads.
fn run(i: i32) {
    let point = i % params.points;
    let tap = i / params.points % params.all_taps;
    let plane = i / params.points / params.all_taps;
    let shared_tap = plane / params.sharing_channels * params.all_taps + tap;
{{ coordinates("window", "point", "count", rank) }}
{{ coordinates("tap", "tap", "taps", rank) }}
    var is_undefined = false;
{% for axis in range(rank) %}
    let given{{ axis }} = load_offset((shared_tap * {{ rank }} + {{ axis }}) * params.points + point);
    is_undefined = is_undefined || is_nan(given{{ axis }});
    let shift{{ axis }} = clamp(given{{ axis }}, -0x1p30f, 0x1p30f);
    let origin{{ axis }} = window{{ axis }} * params.stride_{{ axis }} - params.before_{{ axis }};
    let whole{{ axis }} = origin{{ axis }} + tap{{ axis }} * params.dilation_{{ axis }} + i32(floor(shift{{ axis }}));
    let fraction{{ axis }} = shift{{ axis }} - floor(shift{{ axis }});
{% endfor %}
{{ interpolate(rank, 2, "zeros") }}
{% if masks %}
    value *= load_mask(shared_tap * params.points + point);
{% endif %}
    store_y(i, choose(value, not_a_number(), is_undefined));
}
