"""Lower precision inside a provider: TF32, float16 and int8."""
