"""The Python workers of an embedded Ray, as forks of one process. Each would otherwise import Ray and torch anew."""
