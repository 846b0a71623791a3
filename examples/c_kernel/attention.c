/* A small attention kernel in C, and a program that runs it on the files of `attncheck export`.
 *
 *   cc -O2 -o attention attention.c -lm
 *   attncheck export --config attncheck.toml --out cases
 *   ./attention cases/[0-9]*.in.safetensors
 *   attncheck judge cases
 *
 * With -DPLANT_BUG, a sliding window is one key too short.
 */
#include <math.h>

#include "safetensors.h"

typedef struct {
    long batch, q_len, kv_len, heads, kv_heads, dim, v_dim;
    long offset;      /* query i has its diagonal at key i + offset */
    long left, right; /* the visible keys beside the diagonal, or -1 for all */
    float scale, softcap;
} Problem;

/* Computes one query's output with an online softmax, and returns its LSE. k and v point at the first key. */
static float attend(const Problem *p, long diagonal, const float *q, const float *k, const float *v, float *out) {
    long first = p->left < 0 ? 0 : diagonal - p->left;
    long last = p->right < 0 ? p->kv_len - 1 : diagonal + p->right;
#ifdef PLANT_BUG
    if (p->left > 0) first += 1;
#endif
    float maximum = -INFINITY, total = 0;
    memset(out, 0, p->v_dim * sizeof(float));
    for (long j = first < 0 ? 0 : first; j <= last && j < p->kv_len; j++) {
        const float *key = k + j * p->kv_heads * p->dim, *value = v + j * p->kv_heads * p->v_dim;
        float score = 0;
        for (long d = 0; d < p->dim; d++) score += q[d] * key[d];
        score *= p->scale;
        if (p->softcap > 0) score = p->softcap * tanhf(score / p->softcap);

        float higher = fmaxf(maximum, score), shrink = expf(maximum - higher), weight = expf(score - higher);
        for (long d = 0; d < p->v_dim; d++) out[d] = out[d] * shrink + weight * value[d];
        total = total * shrink + weight;
        maximum = higher;
    }
    if (total == 0) return -INFINITY; /* a query that sees no key gives zeros */
    for (long d = 0; d < p->v_dim; d++) out[d] /= total;
    return maximum + logf(total);
}

/* q, k, v and out are (batch, sequence, head, dim), and lse is (batch, head, query). */
static void attention(const Problem *p, const float *q, const float *k, const float *v, float *out, float *lse) {
    for (long b = 0; b < p->batch; b++)
        for (long h = 0; h < p->heads; h++)
            for (long i = 0; i < p->q_len; i++) {
                long row = (b * p->q_len + i) * p->heads + h;
                long key = b * p->kv_len * p->kv_heads + h / (p->heads / p->kv_heads);
                lse[(b * p->heads + h) * p->q_len + i] =
                    attend(p, i + p->offset, q + row * p->dim, k + key * p->dim, v + key * p->v_dim, out + row * p->v_dim);
            }
}

/* Returns the first of the case's features that the kernel lacks, or NULL. */
static const char *lacking(const File *file) {
    static char features[1024];
    char word[80];
    metadata(file, "features", features, sizeof features);
    for (char *feature = strtok(features, " "); feature; feature = strtok(NULL, " ")) {
        snprintf(word, sizeof word, " %s ", feature);
        if (!strstr(" dense gqa v_dim causal top_left bottom_right window scale softcap ", word)) return feature;
    }
    return NULL;
}

static void run(const File *file, const char *path) {
    Tensor q = tensor(file, "q"), k = tensor(file, "k"), v = tensor(file, "v");
    const char *missing = q.is_f32 ? lacking(file) : "dtype but fp32";
    if (missing) {
        write_unsupported(path, missing);
        return;
    }
    char causal[32];
    metadata(file, "causal", causal, sizeof causal);
    Problem p = {
        .batch = q.shape[0], .q_len = q.shape[1], .heads = q.shape[2], .dim = q.shape[3],
        .kv_len = k.shape[1], .kv_heads = k.shape[2], .v_dim = v.shape[3],
        .offset = strcmp(causal, "top_left") == 0 ? 0 : k.shape[1] - q.shape[1],
        .left = (long)number(file, "window_left"),
        .right = strcmp(causal, "none") == 0 ? (long)number(file, "window_right") : 0,
        .scale = (float)number(file, "scale"), .softcap = (float)number(file, "softcap"),
    };
    long rows = p.batch * p.q_len * p.heads;
    Tensor results[] = {
        {"out", 1, 4, {p.batch, p.q_len, p.heads, p.v_dim}, allocate(rows * p.v_dim * sizeof(float))},
        {"lse", 1, 3, {p.batch, p.heads, p.q_len}, allocate(rows * sizeof(float))},
    };
    attention(&p, q.data, k.data, v.data, results[0].data, results[1].data);
    write_tensors(path, results, 2);
    free(results[0].data);
    free(results[1].data);
}

int main(int argc, char **argv) {
    for (int n = 1; n < argc; n++) {
        char path[4096];
        int stem = (int)strlen(argv[n]) - (int)strlen(".in.safetensors");
        if (stem < 0 || strcmp(argv[n] + stem, ".in.safetensors") != 0) fail("not an input file:", argv[n]);
        snprintf(path, sizeof path, "%.*s.out.safetensors", stem, argv[n]);
        File file = read_file(argv[n]);
        run(&file, path);
        free(file.header);
        free(file.data);
    }
    return 0;
}
