// Eigen's matrix product behind the Fortran BLAS interface. Eigen is headers only, so eigen.py builds this.
#include <Eigen/Core>
#include <string>

template <typename T>
static void gemm(char flip_a, char flip_b, int m, int n, int k, T alpha, const T* a, int lda, const T* b, int ldb,
                 T beta, T* c, int ldc) {
  using Matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic>;
  using Stride = Eigen::OuterStride<>;
  using Operand = Eigen::Map<const Matrix, 0, Stride>;
  Eigen::Map<Matrix, 0, Stride> result(c, m, n, Stride(ldc));
  if (beta == T(0)) result.setZero(); else result *= beta;
  auto times_b = [&](const auto& left) {
    if (flip_b == 'T') result.noalias() += alpha * left * Operand(b, n, k, Stride(ldb)).transpose();
    else result.noalias() += alpha * left * Operand(b, k, n, Stride(ldb));
  };
  if (flip_a == 'T') times_b(Operand(a, k, m, Stride(lda)).transpose());
  else times_b(Operand(a, m, k, Stride(lda)));
}

#define EXPORT_GEMM(name, T)                                                                                   \
  extern "C" void name(char* flip_a, char* flip_b, int* m, int* n, int* k, T* alpha, T* a, int* lda, T* b,     \
                       int* ldb, T* beta, T* c, int* ldc) {                                                    \
    gemm<T>(*flip_a, *flip_b, *m, *n, *k, *alpha, a, *lda, b, *ldb, *beta, c, *ldc);                           \
  }
EXPORT_GEMM(sgemm_, float)
EXPORT_GEMM(dgemm_, double)

extern "C" const char* eigen_version() {
  static const std::string version =
      std::to_string(EIGEN_WORLD_VERSION) + "." + std::to_string(EIGEN_MAJOR_VERSION) + "." +
      std::to_string(EIGEN_MINOR_VERSION) + " (" + std::to_string(8 * EIGEN_MAX_ALIGN_BYTES) + "-bit vectors)";
  return version.c_str();
}
