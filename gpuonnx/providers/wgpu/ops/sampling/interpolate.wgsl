{# Declares `value`: x's plane `plane` at whole<axis> + fraction<axis>, interpolated from `width` taps an axis. #}
{% macro interpolate(rank, width, padding) %}
    var value = 0.0;
    for (var corner = 0; corner < {{ width ** rank }}; corner++) {
        var source = plane;
        var weight = 1.0;
{% for axis in range(rank) %}
        let step{{ axis }} = corner / {{ width ** axis }} % {{ width }} - {{ (width - 1) // 2 }};
{% if width == 1 %}
        var tap_at{{ axis }} = nearest_even(whole{{ axis }}, fraction{{ axis }});
{% else %}
        var tap_at{{ axis }} = whole{{ axis }} + step{{ axis }};
        weight *= {{ "cubic_weight" if width == 4 else "1.0 - " }}(abs(f32(step{{ axis }}) - fraction{{ axis }}));
{% endif %}
{% if padding == "reflection" %}
        tap_at{{ axis }} = mirrored(tap_at{{ axis }}, params.size_{{ axis }}, params.align_corners != 0);
{% elif padding == "zeros" %}
        weight = select(0.0, weight, tap_at{{ axis }} >= 0 && tap_at{{ axis }} < params.size_{{ axis }});
{% endif %}
        source = source * params.size_{{ axis }} + clamp(tap_at{{ axis }}, 0, params.size_{{ axis }} - 1);
{% endfor %}
        if weight != 0.0 {
            value += weight * load_x(source);
        }
    }
{%- endmacro %}
