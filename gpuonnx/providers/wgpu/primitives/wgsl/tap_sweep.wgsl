{# A child template sets up its indices in `locate`. In `term` it declares `term`, or skips the tap. #}
// The result is [rows, positions, parts, inner], where each part covers a run of taps.
fn run(i: i32) {
    let column = i % params.inner;
    let first_tap = i / params.inner % params.parts * {{ taps_per_thread }};
    let position = i / params.inner / params.parts % params.positions;
    let row = i / params.inner / params.parts / params.positions;
{% block locate %}{% endblock %}
    var total = {{ identity }};
    for (var tap = first_tap; tap < min(first_tap + {{ taps_per_thread }}, params.taps); tap++) {
{% block term %}{% endblock %}
        total = {{ combine }}(total, term);
    }
    store_y(i, total);
}
