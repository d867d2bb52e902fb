"""Operations on two matrices, and the table that chooses their rules."""
