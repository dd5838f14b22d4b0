// Decodes a slice that the kernel has sent.
import { bytesOf } from "../core/format.js";

const ARRAYS = {
  bool: Uint8Array,
  uint8: Uint8Array,
  int8: Int8Array,
  uint16: Uint16Array,
  int16: Int16Array,
  uint32: Uint32Array,
  int32: Int32Array,
  uint64: BigUint64Array,
  int64: BigInt64Array,
  float32: Float32Array,
  float64: Float64Array,
};

const unpack = ({ dtype, data }) => new ARRAYS[dtype](bytesOf(data).buffer);

/** Integers are subtracted exactly, and equal NaNs or infinities differ by 0. */
function subtract(got, expected) {
  if (typeof got === "bigint" && typeof expected === "bigint") return Number(got - expected);
  const [a, b] = [Number(got), Number(expected)];
  return a === b || Object.is(a, b) ? 0 : a - b;
}

export function unpackPlane(answer) {
  const [height, width] = answer.size;
  const values = answer.values.map(unpack);
  const [rows, columns] = answer.places.map(unpack);
  const [top, left] = answer.origin;
  return {
    height,
    width,
    values,
    dtypes: answer.values.map(({ dtype }) => dtype),
    range: answer.range,
    block: answer.block,
    origin: answer.origin,
    wrong: answer.wrong && unpack(answer.wrong),
    difference: values[1] && Float64Array.from(values[0], (got, at) => subtract(got, values[1][at])),
    /** The row and column in the slice of the element that a cell shows. */
    placeOf: (cell) => (rows ? [rows[cell], columns[cell]] : [top + Math.floor(cell / width), left + (cell % width)]),
  };
}
