{# coefficients[0] + coefficients[1] * x + ..., by Horner's rule. #}
{% macro polynomial(x, coefficients) -%}
{% for c in coefficients %}{{ "%.9e" % c }}{% if not loop.last %} + {{ x }} * ({% endif %}{% endfor %}{{ ")" * (coefficients | length - 1) }}
{%- endmacro %}
