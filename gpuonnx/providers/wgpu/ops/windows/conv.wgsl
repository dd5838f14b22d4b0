{% extends "gemm.wgsl" %}
{% from "macros.wgsl" import coordinates %}

{# Batches are groups, rows a group's filters, and columns output positions. k runs over channels and taps. #}
{% block factors %}
// A window's first tap, which may lie in the padding: its coordinates, and its place in x.
struct Window { {% for axis in range(rank) %}at{{ axis }}: i32, {% endfor %}place: i32 }

fn left_start(group: i32, row: i32) -> i32 { return (group * params.rows + row) * params.depth; }

fn right_start(group: i32, column: i32) -> Window {
    let sample = i32(u32(column) / u32(params.width));
{{ coordinates("position", "column - sample * params.width", "count", rank) }}
    var window: Window;
    window.place = (sample * params.batches + group) * params.channels;
{% for axis in range(rank) %}
    window.at{{ axis }} = position{{ axis }} * params.stride_{{ axis }} - params.before_{{ axis }};
    window.place = window.place * params.size_{{ axis }} + window.at{{ axis }};
{% endfor %}
    return window;
}

fn left(start: i32, k: i32) -> {{ T }} { return load_w(start + k); }

fn right(window: Window, k: i32) -> {{ T }} {
    var channel = u32(k);
{% for axis in range(rank - 1, -1, -1) %}
{% if is_pointwise %}
    let ahead{{ axis }} = 0;
{% else %}
    let ahead{{ axis }} = i32(channel % u32(params.taps_{{ axis }})) * params.dilation_{{ axis }};
    channel /= u32(params.taps_{{ axis }});
{% endif %}
{% endfor %}
    var ahead = i32(channel);
    var inside = true;
{% for axis in range(rank) %}
    ahead = ahead * params.size_{{ axis }} + ahead{{ axis }};
    inside &= u32(window.at{{ axis }} + ahead{{ axis }}) < u32(params.size_{{ axis }});
{% endfor %}
    return select({{ T }}(), load_x(select(0, window.place + ahead, inside)), inside);
}
{% endblock %}
