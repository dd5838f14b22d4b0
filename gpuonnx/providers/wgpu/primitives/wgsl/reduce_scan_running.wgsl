{# Stores either each part's `totals`, or each element's `result`, given the total of the parts `before`. #}
{% set bound = bindings | map("first") | list %}
// Each thread walks one part of a line of [outer, count, inner].
fn run(i: i32) {
    let start = i / params.inner % params.parts * {{ run }};
    let first = i / params.inner / params.parts * params.count * params.inner + i % params.inner;
    var total = {{ "load_before(i)" if "before" in bound else how.identity }};
    for (var k = start; k < min(start + {{ run }}, params.count); k++) {
        let at = first + select(k, params.count - 1 - k, params.reverse != 0) * params.inner;
        let x = load_x(at);
        let next = {{ how.combine }}(total, {{ how.term }});
{% if "result" in bound %}
        if params.exclusive == 0 {
            total = next;
        }
        store_result(at, {{ how.finish }});
{% endif %}
        total = next;
    }
{% if "totals" in bound %}
    store_totals(i, total);
{% endif %}
}
