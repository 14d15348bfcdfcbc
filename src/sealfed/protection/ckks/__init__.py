"""CKKS on Microsoft SEAL. Nothing outside this package imports TenSEAL."""
