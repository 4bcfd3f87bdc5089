// Points a loaded object's calls of libc at other functions, by rewriting its offset table.
// Interposing through LD_PRELOAD would miss forked ranks, and would catch every native library.
#pragma once
#include <link.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
  const char *name;  // NULL ends a list
  void *function;
} Hook;

// Returns whether the address lies in one of the object's segments of that type.
static bool holds(const struct dl_phdr_info *object, ElfW(Word) type, const void *address) {
  for (int i = 0; i < object->dlpi_phnum; i++) {
    const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
    uintptr_t offset = (uintptr_t)address - object->dlpi_addr - segment->p_vaddr;
    if (segment->p_type == type && offset < segment->p_memsz) return true;
  }
  return false;
}

// Returns the value with that tag in the object's dynamic section, or 0 if there is none.
static uintptr_t dynamic_value(const struct dl_phdr_info *object, ElfW(Sxword) tag) {
  for (int i = 0; i < object->dlpi_phnum; i++) {
    if (object->dlpi_phdr[i].p_type != PT_DYNAMIC) continue;
    const ElfW(Dyn) *entry = (void *)(object->dlpi_addr + object->dlpi_phdr[i].p_vaddr);
    for (; entry->d_tag != DT_NULL; entry++)
      if (entry->d_tag == tag) return entry->d_un.d_val;
  }
  return 0;
}

// Returns the address of the table with that tag. glibc relocates these addresses on most machines,
// and other loaders never do.
static void *dynamic_table(const struct dl_phdr_info *object, ElfW(Sxword) tag) {
  uintptr_t address = dynamic_value(object, tag);
  return (void *)(address < object->dlpi_addr ? address + object->dlpi_addr : address);
}

// Writes one entry of the offset table, even if the loader has made its page read-only.
static bool overwrite(const struct dl_phdr_info *object, void **entry, void *function) {
  size_t size = sysconf(_SC_PAGESIZE);
  char *page = (char *)((uintptr_t)entry & -size);
  bool is_protected = holds(object, PT_GNU_RELRO, page + size - 1);
  if (is_protected && mprotect(page, size, PROT_READ | PROT_WRITE)) return false;
  *entry = function;
  if (is_protected) mprotect(page, size, PROT_READ);
  return true;
}

// Rebinds the symbols of one table of relocations, whose tags are `table` and `size`.
static int rebind_table(const struct dl_phdr_info *object, int table, int size, const Hook *hooks) {
  const ElfW(Sym) *symbols = dynamic_table(object, DT_SYMTAB);
  const char *names = dynamic_table(object, DT_STRTAB);
  const ElfW(Rela) *relocations = dynamic_table(object, table);
  size_t count = dynamic_value(object, size) / sizeof *relocations;
  int rebound = 0;
  for (size_t i = 0; i < count; i++) {
    const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(relocations[i].r_info)];
    void **entry = (void **)(object->dlpi_addr + relocations[i].r_offset);
    if (!symbol->st_name || symbol->st_shndx != SHN_UNDEF) continue;
    for (const Hook *hook = hooks; hook->name; hook++)
      if (!strcmp(hook->name, names + symbol->st_name))
        rebound += overwrite(object, entry, hook->function);
  }
  return rebound;
}

// Points the object's imports at the hooks of the same names. Returns how many it has changed.
static int rebind(const struct dl_phdr_info *object, const Hook *hooks) {
  return rebind_table(object, DT_JMPREL, DT_PLTRELSZ, hooks) +
         rebind_table(object, DT_RELA, DT_RELASZ, hooks);
}
