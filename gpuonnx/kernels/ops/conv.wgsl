{% extends "toolkit/product.wgsl" %}

{# Rows are a group's filters, columns are output positions, and k runs over channels and taps. #}
{% block locate %}
    var position = column;
    var tap_rest = params.start;
{% for axis in range(rank - 1, -1, -1) %}
    let origin{{ axis }} = position % params.count_{{ axis }} * params.stride_{{ axis }} - params.before_{{ axis }};
    position /= params.count_{{ axis }};
    var tap{{ axis }} = tap_rest % params.taps_{{ axis }};
    tap_rest /= params.taps_{{ axis }};
{% endfor %}
    var channel = batch * params.channels + tap_rest;
{% for r in range(tile_rows) %}
    let w_row{{ r }} = (batch % params.groups * params.rows + row{{ r }}) * params.depth;
{% endfor %}
{% endblock %}

{% block factors %}
            var x_at = vec4i(channel);
            var inside = vec4(true);
{% for axis in range(rank) %}
            let at{{ axis }} = origin{{ axis }} + tap{{ axis }} * params.dilation_{{ axis }};
            inside = select(vec4(false), inside, vec4u(at{{ axis }}) < vec4u(u32(params.size_{{ axis }})));
            x_at = x_at * params.size_{{ axis }} + at{{ axis }};
{% endfor %}
            x_at = select(vec4i(), x_at, inside);
            let loaded = vec4(load_x(x_at.x), load_x(x_at.y), load_x(x_at.z), load_x(x_at.w));
            let b = select(vec4<{{ T }}>(), loaded, inside);
{% for r in range(tile_rows) %}
            let a{{ r }} = load_w(w_row{{ r }} + k);
{% endfor %}
            // Count on like an odometer, which saves dividing k.
            var carry = 1;
{% for axis in range(rank - 1, -1, -1) %}
            tap{{ axis }} += carry;
            carry = i32(tap{{ axis }} == params.taps_{{ axis }});
            tap{{ axis }} *= 1 - carry;
{% endfor %}
            channel += carry;
{% endblock %}
