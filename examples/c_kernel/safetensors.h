/* Reads the safetensors files that `attncheck export` writes, and writes float32 ones, on a little-endian machine.
 *
 * A file is the length of a JSON header as 8 bytes, that header, and the tensors' bytes. An export's headers have no
 * white space, so searching them for a key is enough; this is no reader for other files.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    char *header, *data;
} File;

typedef struct {
    const char *name;
    int is_f32, rank;
    long shape[4];
    float *data;
} Tensor;

static void fail(const char *what, const char *name) {
    fprintf(stderr, "%s %s\n", what, name);
    exit(1);
}

static void *allocate(size_t size) {
    void *memory = calloc(size + 1, 1); /* the extra zero ends a string */
    if (!memory) fail("out of", "memory");
    return memory;
}

static File read_file(const char *path) {
    FILE *stream = fopen(path, "rb");
    uint64_t length;
    if (!stream || fseek(stream, 0, SEEK_END) != 0) fail("cannot open", path);
    uint64_t size = (uint64_t)ftell(stream);
    rewind(stream);
    if (fread(&length, 8, 1, stream) != 1 || length > size - 8) fail("damaged:", path);
    size -= 8 + length;
    File file = {allocate(length), allocate(size)};
    if (fread(file.header, 1, length, stream) != length || fread(file.data, 1, size, stream) != size)
        fail("cannot read", path);
    fclose(stream);
    return file;
}

/* Returns the text after "key": and an opening character. */
static char *after(const char *text, const char *key, char opening) {
    char pattern[80];
    int length = snprintf(pattern, sizeof pattern, "\"%s\":%c", key, opening);
    char *found = strstr(text, pattern);
    if (!found) fail("the header has no", key);
    return found + length;
}

static void metadata(const File *file, const char *key, char *value, size_t size) {
    const char *start = after(file->header, key, '"');
    snprintf(value, size, "%.*s", (int)strcspn(start, "\""), start);
}

static double number(const File *file, const char *key) { return atof(after(file->header, key, '"')); }

static Tensor tensor(const File *file, const char *name) {
    const char *entry = after(file->header, name, '{');
    Tensor x = {.name = name, .is_f32 = strncmp(after(entry, "dtype", '"'), "F32", 3) == 0};
    x.rank = sscanf(after(entry, "shape", '['), "%ld,%ld,%ld,%ld", x.shape, x.shape + 1, x.shape + 2, x.shape + 3);
    x.data = (float *)(file->data + atol(after(entry, "data_offsets", '[')));
    return x;
}

static size_t bytes_of(const Tensor *x) {
    size_t size = sizeof(float);
    for (int axis = 0; axis < x->rank; axis++) size *= x->shape[axis];
    return size;
}

static void write_file(const char *path, const char *header, const Tensor *tensors, int count) {
    FILE *stream = fopen(path, "wb");
    uint64_t length = (strlen(header) + 7) / 8 * 8; /* spaces pad it, so that the data is aligned */
    if (!stream) fail("cannot create", path);
    fwrite(&length, 8, 1, stream);
    fprintf(stream, "%-*s", (int)length, header);
    for (int n = 0; n < count; n++) fwrite(tensors[n].data, 1, bytes_of(&tensors[n]), stream);
    if (ferror(stream) || fclose(stream) != 0) fail("cannot write", path);
}

static void write_tensors(const char *path, const Tensor *tensors, int count) {
    char *header = allocate(256 * count), *end = header;
    size_t offset = 0;
    for (int n = 0; n < count; n++) {
        const Tensor *x = &tensors[n];
        end += sprintf(end, "%c\"%.32s\":{\"dtype\":\"F32\",\"shape\":", n ? ',' : '{', x->name);
        for (int axis = 0; axis < x->rank; axis++) end += sprintf(end, "%c%ld", axis ? ',' : '[', x->shape[axis]);
        end += sprintf(end, "],\"data_offsets\":[%zu,%zu]}", offset, offset + bytes_of(x));
        offset += bytes_of(x);
    }
    strcpy(end, "}");
    write_file(path, header, tensors, count);
    free(header);
}

/* Declines a case, with a file that holds only the reason. */
static void write_unsupported(const char *path, const char *missing) {
    char header[256];
    snprintf(header, sizeof header, "{\"__metadata__\":{\"unsupported\":\"no %.100s\"}}", missing);
    write_file(path, header, NULL, 0);
}
