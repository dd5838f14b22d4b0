// A negative index counts from the end of its axis.
fn from_start(index: i32, size: i32) -> i32 { return select(index, index + size, index < 0); }
