{# Declares <name>0, <name>1, ...: the coordinates of a flat index in the shape params.<sizes>. #}
{% macro coordinates(name, index, sizes, rank) %}
    var {{ name }}_rest = {{ index }};
{% for axis in range(rank - 1, 0, -1) %}
    let {{ name }}{{ axis }} = i32(u32({{ name }}_rest) % u32(params.{{ sizes }}_{{ axis }}));
    {{ name }}_rest = i32(u32({{ name }}_rest) / u32(params.{{ sizes }}_{{ axis }}));
{% endfor %}
    let {{ name }}0 = {{ name }}_rest;
{%- endmacro %}

{# Those coordinates' offset under params.<strides>, as terms to add. #}
{% macro offset(name, strides, rank) %}
{%- for axis in range(rank) %} + {{ name }}{{ axis }} * params.{{ strides }}_{{ axis }}{% endfor %}
{%- endmacro %}

{# coefficients[0] + coefficients[1] * x + ..., by Horner's rule. #}
{% macro polynomial(x, coefficients) -%}
{% for c in coefficients %}{{ "%.9e" % c }}{% if not loop.last %} + {{ x }} * ({% endif %}{% endfor %}{{ ")" * (coefficients | length - 1) }}
{%- endmacro %}
