// A negative index counts from the end of its axis.
fn from_start(index: i32, size: i32) -> i32 { return select(index, index + size, index < 0); }

// The first place in [start, end) whose key is at least `key`. The shader must bind ascending `keys`.
fn first_key_from(key: i32, start: i32, end: i32) -> i32 {
    var low = start;
    var high = end;
    while low < high {
        let middle = low + ((high - low) >> 1u);
        if load_keys(middle) < key {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}
