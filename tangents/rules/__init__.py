"""Operations on matrices, with their derivative rules."""
