// Absolute paths with no "." or ".." and no slash at the end. The root is the empty string.
#pragma once
#include <dirent.h>
#include <limits.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <vector>

using Path = std::string;

// Thrown to make the program's system call fail with this errno.
struct Failure {
  int error;
};

// Returns the result of a call of the tracer's own, or passes its failure on to the program.
inline long checked(long result) {
  if (result < 0) throw Failure{errno};
  return result;
}

inline const char* c_path(const Path& path) { return path.empty() ? "/" : path.c_str(); }

inline Path parent_of(const Path& path) { return path.substr(0, path.rfind('/')); }

// Returns whether the path is the folder, or lies anywhere below it.
inline bool is_within(const Path& path, const Path& folder) {
  return path.compare(0, folder.size(), folder) == 0 &&
         (path.size() == folder.size() || path[folder.size()] == '/');
}

inline std::string link_text(const Path& link) {
  char text[PATH_MAX];
  return std::string(text, checked(readlink(link.c_str(), text, sizeof text)));
}

struct Listed {
  std::string name;
  unsigned char type;  // one of the DT_ constants
};

inline std::vector<Listed> listing_of(const Path& folder) {
  DIR* stream = opendir(c_path(folder));
  if (!stream) throw Failure{errno};
  std::vector<Listed> listing;
  while (const dirent* entry = readdir(stream)) {
    const std::string name = entry->d_name;
    if (name != "." && name != "..") listing.push_back({name, entry->d_type});
  }
  closedir(stream);
  return listing;
}
